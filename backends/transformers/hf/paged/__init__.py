"""Runs many sequences in one forward pass, over caches that Enginebay owns."""
