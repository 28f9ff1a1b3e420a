"""How the command line reaches jobs and their logs. All but `cluster` is quick to import."""
