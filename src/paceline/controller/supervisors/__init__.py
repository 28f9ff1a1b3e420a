"""The server that supervisors connect to. It receives their reports and sends their orders."""
