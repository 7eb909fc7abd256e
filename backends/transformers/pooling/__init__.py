"""Embeddings, reranking and token classification."""
