"""transformers' own models, on torch."""
