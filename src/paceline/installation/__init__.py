"""What puts Paceline into a cluster, and takes it out again."""
