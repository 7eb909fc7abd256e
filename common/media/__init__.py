"""Images, video and audio in a request: decoding them, and placing them in the prompt."""
