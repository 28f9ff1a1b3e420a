"""The back ends. Each implements the interfaces of `controller/backend.py`, and never decides."""
