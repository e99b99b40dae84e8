"""Many tiny tensors travel in bundles, and many small arrays in a pool. They arrive as if each had come alone."""

import numpy as np
import torch

from dualplane.values.bundles import FEWEST
from tests.support.setups import on
from tests.support.tensors import LAYOUTS, assert_same, laid_out, sample

PLANES = ("alone", "shm-2", "shm-3", "gloo-2", "nccl-3")
FORMS = [
    (torch.float32, ()),
    (torch.uint8, (3,)),
    (torch.bfloat16, (2, 3)),
    (torch.int64, (1, 2, 2, 2)),
    (torch.bool, (1,)),
]


def tiny(rank, count, device):
    """Several specs by turns, in every layout, beside a tensor on the device and some arrays."""
    tensors = [
        laid_out(sample(dtype, shape, rank + index), LAYOUTS[index % len(LAYOUTS)], "cpu")
        for index in range(count)
        for dtype, shape in FORMS
    ]
    arrays = [np.arange(index % 4) + rank for index in range(count)]
    return {"tensors": tensors, "tied": tensors[5], "device": torch.full((2,), rank, device=device), "arrays": arrays}


def every_call(ctx):
    ranks = range(ctx.world_size)
    before = (ctx.rank - 1) % ctx.world_size
    for count in (FEWEST + 4, 400):  # in the handshake, if it has room, and after it
        everyones = [tiny(rank, count, ctx.device) for rank in ranks]
        mine = everyones[ctx.rank]
        gathered = ctx.all_gather(mine, async_op=True).wait()
        assert_same(gathered, everyones)
        assert gathered[0]["tied"] is gathered[0]["tensors"][5]
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in gathered[0]["tensors"])
        assert_same(ctx.scatter(everyones), mine)
        sending = ctx.send(mine, dst=(ctx.rank + 1) % ctx.world_size, async_op=True)
        assert_same(ctx.recv(src=before), everyones[before])
        sending.wait()
        out = tiny(7, count, ctx.device)
        out["tensors"] = [torch.zeros(*tensor.shape, 2, dtype=tensor.dtype)[..., 0] for tensor in out["tensors"]]
        out["tied"] = out["tensors"][5]
        ctx.broadcast(mine, out=out)
        assert_same(out, everyones[0])


@on(*PLANES)
def test_every_call_delivers_them(ranks):
    ranks(every_call)


def bits_and_views(ctx):
    flat = torch.arange(0x7F81, 0x7F81 + 2 * FEWEST, dtype=torch.int16)  # as bfloat16, signalling NaNs
    parameters = [torch.nn.Parameter(part.view(torch.bfloat16).clone()) for part in flat.split(2)]
    with torch.inference_mode():
        handle = ctx.broadcast(parameters, async_op=True)
    assert torch.cat([each.detach().view(torch.int16) for each in handle.wait()]).tolist() == flat.tolist()
    mine = flat * (ctx.rank == 0)
    value = [mine, *mine.split(1)]
    ctx.broadcast(value, out=value)
    assert mine.tolist() == flat.tolist()


@on("shm-pair")
def test_they_keep_their_bits_and_may_be_views_of_a_buffer_in_out(ranks):
    ranks(bits_and_views)
