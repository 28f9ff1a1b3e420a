"""The replica runtime that runs each replica as a process tree on this machine."""
