"""Everything that Enginebay changes inside SGLang, with one file for each change.

In the engine's own process:

    guest.py         SGLang takes over no signal, and checks lengths as the core does
    processors.py    two media processors keep the settings that they would drop

In each scheduler process, installed by `scheduler.py`:

    reports.py       a rank reports its memory use, and the cause of its failure
    detokenizer.py   token ids go straight back to the adapter
    context.py       a prompt may use the whole context
    stop.py          only the request's own stop ids end it
    logprobs.py      logprobs are the model's own
    grammar.py       llguidance gets the core's vocabulary, and its failures are errors
    embeddings.py    input embeddings are treated as tokens
    prefill.py       some vision models prefill one request at a time
    pooling.py       embeddings are pooled as the checkpoint says

`hooks.py` installs a patch only if its target still has the parameters that the patch names.
"""
