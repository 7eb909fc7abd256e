"""TensorRT-LLM, through its LLM API."""
