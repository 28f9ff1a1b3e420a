"""From evidence to cause. Pure."""
