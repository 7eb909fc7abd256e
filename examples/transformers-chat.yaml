# Chat with tool calls, on a CPU or a GPU. Copy it to LocalAI's models folder, or run it alone:
#   ./run.sh serve --config examples/transformers-chat.yaml --http 127.0.0.1:8000
name: assistant
backend: enginebay
known_usecases: [chat, completion, score]
parameters:
  model: ibm-granite/granite-4.0-350m
max_model_len: 8192
template:
  # The model's own template. Its tool and reasoning formats are detected from it.
  use_tokenizer_template: true
