"""What the rooms pass between them: sequences, chunks, and the interface of a runner."""
