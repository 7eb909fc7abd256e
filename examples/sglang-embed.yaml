# Embeddings, with the checkpoint's own pooling and normalisation.
name: embedder
backend: enginebay-sglang
embeddings: true
known_usecases: [embeddings]
parameters:
  model: sentence-transformers/all-MiniLM-L6-v2
