"""The `SglangEncoder` service: the encoder of SGLang's encode-prefill-decode mode."""
