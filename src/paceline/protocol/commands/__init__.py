"""Parses the commands of jobs, so that validation, `paceline run` and the supervisor agree."""
