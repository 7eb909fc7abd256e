# Chat about images.
name: looker
backend: enginebay
known_usecases: [chat, vision]
parameters:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
template:
  use_tokenizer_template: true
engine_args:
  # One tile for each image, in place of up to 17.
  mm_processor_kwargs: {size: {longest_edge: 512}}
