"""What every protocol is given: the server's settings, and the host that holds its one model."""
