"""Carries a launcher's remote commands to the supervisors of its hosts, in place of ssh."""
