# A cross-encoder for /v1/rerank.
name: ranker
backend: enginebay-sglang
reranking: true
known_usecases: [rerank]
parameters:
  model: cross-encoder/ms-marco-MiniLM-L6-v2
