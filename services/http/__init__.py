"""The HTTP API: OpenAI's, Anthropic's, and vLLM's additions.

Each protocol's folder maps its body to the core's `Request`, and the core's outputs to its reply.

    chat/, completions/     /v1/chat/completions and /v1/completions; they share choices.py
    responses/, messages/   /v1/responses and /v1/messages; they share blocks.py
    pooling.py, tokens.py   embeddings, reranking and scores; tokenizing
    models.py               the names that `model` may hold

What every route uses:

    server.py, uvicorn_server.py    the listener
    app.py, edge.py                 the table of routes; the token, the body's size, disconnects
    body.py                         JSON bodies, and what becomes of an unknown field
    generation.py, content.py       the sampling and constraint fields; a message's parts
    wire.py, errors.py              JSON and server-sent events; each protocol's error shape
"""
