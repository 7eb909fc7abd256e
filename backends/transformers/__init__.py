"""The embedded engine: transformers' models under our own batching loop."""
