"""The batching loop: its step, its thread, and how much it holds at once."""
