"""Programs that test a running server or a GPU. Each runs as `python -m tests.programs.NAME`."""
