"""The comparisons in docs/performance.md. `python -m benchmarks --help` lists them."""
