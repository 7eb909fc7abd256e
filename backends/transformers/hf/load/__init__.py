"""From a checkpoint to the fastest runner that gives the model's own logits."""
