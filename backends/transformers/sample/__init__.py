"""From logits to tokens: the sampler and grammar masks."""
