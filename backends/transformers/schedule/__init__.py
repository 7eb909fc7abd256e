"""Which tokens each step computes: sequences, KV blocks, the scheduler and draft tokens."""
