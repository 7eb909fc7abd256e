"""What a model does besides generating: embedding, reranking, scoring and finding entities."""
