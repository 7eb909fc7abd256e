"""Turns what a user wrote about a model into the configuration that an engine loads it with."""
