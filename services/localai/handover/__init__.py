"""Passes a model that Enginebay does not serve to one of LocalAI's stock backends."""
