# Chat with reasoning and tool calls on TensorRT-LLM. Check it without loading the weights:
#   ./run.sh --engine trtllm doctor --config examples/trtllm-chat.yaml
name: assistant
backend: enginebay-trtllm
known_usecases: [chat, completion]
parameters:
  model: HuggingFaceTB/SmolLM3-3B
max_model_len: 16384
gpu_memory_utilization: 0.8
template:
  use_tokenizer_template: true
engine_args:
  max_num_seqs: 64  # Understood by every engine.
  max_num_tokens: 8192  # TensorRT-LLM's own; another engine warns and goes on.
