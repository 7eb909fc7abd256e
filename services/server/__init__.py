"""The server process: it hosts one model, reports its health and watches its parent."""
