"""The scheduler: admission, placement and autoscaling. It is pure, with no I/O and no clock."""
