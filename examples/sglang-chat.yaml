# Chat with reasoning and tool calls on SGLang. Check it without loading the weights:
#   ./run.sh --engine sglang doctor --config examples/sglang-chat.yaml
name: assistant
backend: enginebay-sglang
known_usecases: [chat, completion]
parameters:
  model: HuggingFaceTB/SmolLM3-3B
max_model_len: 16384
gpu_memory_utilization: 0.8
template:
  use_tokenizer_template: true
engine_args:
  max_num_seqs: 64  # Understood by every engine.
  chunked_prefill_size: 8192  # SGLang's own; another engine warns and goes on.
