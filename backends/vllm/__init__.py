"""vLLM, through its AsyncLLM."""
