"""Images, video and audio: from files to the embeddings of their tokens."""
