"""Adds Enginebay to LocalAI's backends folder, and takes it out again."""
