"""How the command line reaches the local controller and reads logs. Quick to import."""
