"""A job with no `with` block, whose last rank raises. Rank 0 waits for it, and any others are busy."""

import time

import dualplane as dp


def load_batch():
    raise KeyError("no such sample")


ctx = dp.CommContext()
ctx.barrier()
if ctx.rank == ctx.world_size - 1:
    load_batch()
if ctx.rank > 0:
    time.sleep(600)
ctx.all_reduce(1, async_op=True).wait()
