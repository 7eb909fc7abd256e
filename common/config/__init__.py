"""From what a user wrote about a model to what an engine needs to load it."""
