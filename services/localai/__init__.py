"""LocalAI's `Backend` gRPC contract."""
