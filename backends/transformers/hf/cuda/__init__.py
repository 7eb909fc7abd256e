"""Triton kernels and CUDA graphs. Each kernel is tested against a torch reference."""
