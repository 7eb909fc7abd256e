"""A load generator for any LocalAI backend and any OpenAI server."""
