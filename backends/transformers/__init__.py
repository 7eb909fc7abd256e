"""The embedded engine: transformers' models under our own batching loop."""

import os

# OpenMP reads these when torch is imported. Its workers should spin across the Python between two
# matrix products, but no longer: the front process, and other models, need the same cores.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("KMP_BLOCKTIME", "1")
