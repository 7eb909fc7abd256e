"""The HTTP API: OpenAI's, Anthropic's, and vLLM's additions.

Each protocol's folder maps its body to the core's `Request`, and the core's outputs to its reply.

    chat/, completions/             /v1/chat/completions and /v1/completions
    responses/, messages/           /v1/responses and /v1/messages
    pooling.py, tokens.py           embeddings, reranking and scores; tokenizing
    shared/                         what those have in common
    server.py, uvicorn_server.py    the listener
    app.py, edge.py                 the table of routes; the body's size, disconnects
    access.py                       the token, and the Origin and Host headers
"""
