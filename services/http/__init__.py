"""The OpenAI-compatible HTTP API.

server.py, runner.py    the listener, and uvicorn as a guest on our loop
app.py, edge.py         the routes; what surrounds each (token, size, disconnect, errors)
bodies.py, requests.py  JSON in, and what it asks of the core
chat.py, text.py        outputs to the choices of a chat and of a text completion
generation.py           choices to a whole completion, or to chunks
pooling.py              embeddings and reranking
responses.py            JSON, server-sent events and errors out
"""
