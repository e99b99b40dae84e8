"""Collectives that gradients flow through.

Each takes the arguments of the context's call of the same name, and gives the same result. The gradient is that of
the sum of all ranks' losses, so every rank must backpropagate through each call.
"""

from dualplane.autograd.collectives import all_gather, all_reduce, all_to_all, broadcast, reduce_scatter

__all__ = ["all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter"]
