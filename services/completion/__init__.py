"""Our own completion service, for what LocalAI's schema cannot carry: ids and embeddings in."""
