"""The replica runtime that runs each replica as a pod."""
