"""A controller's metrics, log and webhook. See docs/guides/observability.md."""
