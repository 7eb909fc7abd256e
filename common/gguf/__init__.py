"""GGUF files: reading their headers, and describing them as transformers checkpoints."""
