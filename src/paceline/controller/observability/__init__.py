"""A controller's metrics, log and webhook. See docs/observability.md."""
