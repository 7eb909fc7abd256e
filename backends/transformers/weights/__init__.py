"""The weight store: from a checkpoint's tensors to the matrices that the CPU kernels multiply.

It knows formats and no models, and serves the compiled step and torch alike.
"""
