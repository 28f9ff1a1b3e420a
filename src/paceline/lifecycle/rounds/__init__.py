"""Starts, follows and ends the rounds of a job, and tells each member what to do."""
