"""A GGUF file's tokenizer, rebuilt from its header so that it gives llama.cpp's token ids.

pre_tokenizers.py   what each pre-tokenizer's name stands for
vocabulary.py       the header's keys, checked; it imports nothing slow
backend.py          the `tokenizers.Tokenizer` for each kind of vocabulary
"""
