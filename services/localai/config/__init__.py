"""A model as LocalAI describes it: in YAML, and in the `ModelOptions` made from that."""
