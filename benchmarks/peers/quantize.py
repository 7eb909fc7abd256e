"""llama.cpp's own quantizer: `quantize.py SOURCE TARGET TYPE`, in the peers' environment."""

import sys

import llama_cpp as llama

source, target, kind = sys.argv[1:]
settings = llama.llama_model_quantize_default_params()
settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
sys.exit(llama.llama_model_quantize(source.encode(), target.encode(), settings))
