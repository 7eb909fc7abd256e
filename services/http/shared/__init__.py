"""What the HTTP protocols share.

body.py                     JSON bodies, and what becomes of an unknown field
generation.py, content.py   the sampling and constraint fields; a message's parts
choices.py, blocks.py       replies as choices (chat, completions) or blocks (responses, messages)
models.py                   the names that `model` may hold
prompt_tokens.py            counting a prompt's tokens
wire.py, errors.py          JSON and server-sent events; each protocol's error shape
"""
