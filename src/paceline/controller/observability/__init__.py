"""What a controller tells the outside: metrics, logs and the webhook. See docs/observability.md."""
