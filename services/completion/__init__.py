"""Enginebay's own gRPC completion service. It takes token ids and input embeddings as prompts."""
