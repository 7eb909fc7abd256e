"""Runs an engine in a supervised child process, behind the same `Engine` interface.

The front process never waits on an engine's imports or its hold on the GIL, an engine that replaces
signal handlers reaches only the child, and killing one process group frees everything.
"""
