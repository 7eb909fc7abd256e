"""Which tokens each step computes: KV blocks, the scheduler and draft tokens."""
