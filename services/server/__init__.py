"""The server process: it opens the listeners, watches its parent and drains at the end."""
