"""The `enginebay` command line."""
