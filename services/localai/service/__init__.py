"""Answers the calls of LocalAI's `Backend` service."""
