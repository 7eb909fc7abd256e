"""A torch model whose large weights are the store's matrices, multiplied by the CPU kernels.

Decoding on a CPU is bound by reading the weights, so narrower weights are faster ones.
"""
