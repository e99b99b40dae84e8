"""More rows of speed.py: unchanged torch.distributed calls, on a group of the backend and on one of gloo."""

import os
from functools import cache, partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from workloads import MB, Entries, Libraries, Row, Run, entries, pattern, size_name

import dualplane.backend


@cache
def backend_group(shared_memory: bool) -> dist.ProcessGroup:
    with patch.dict(os.environ, DUALPLANE_SHARED_MEMORY=str(shared_memory)):
        return dist.new_group(backend=dualplane.backend.NAME)


def there_and_back(x: torch.Tensor, out: torch.Tensor, group: dist.ProcessGroup) -> None:
    calls = [partial(dist.send, x), partial(dist.recv, out)]
    for call in calls[:: -1 if group.rank() % 2 else 1]:
        call(group.rank() ^ 1, group)


def swap(x: torch.Tensor, out: torch.Tensor, group: dist.ProcessGroup) -> None:
    peer = group.rank() ^ 1
    batch = [dist.P2POp(dist.isend, x, peer, group), dist.P2POp(dist.irecv, out, peer, group)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()


STOCK_CALLS = {
    "all_reduce": lambda x, out, group: dist.all_reduce(out, group=group),
    "all_reduce, async": lambda x, out, group: dist.all_reduce(out, group=group, async_op=True).wait(),
    "broadcast": lambda x, out, group: dist.broadcast(out, 0, group),
    "all_gather_into_tensor": lambda x, out, group: dist.all_gather_into_tensor(
        out, x[: len(x) // group.size()], group
    ),
    "reduce_scatter_tensor": lambda x, out, group: dist.reduce_scatter_tensor(
        out[: len(x) // group.size()], x, group=group
    ),
    "all_to_all_single": lambda x, out, group: dist.all_to_all_single(out, x, group=group),
    "send and recv, there and back": there_and_back,
    "batch_isend_irecv": swap,
}


def stock_call(libraries: Libraries, nbytes: int, name: str, shared_memory: bool) -> Entries:
    ctx = libraries.ctx
    x = pattern(max(nbytes // 4, ctx.world_size), ctx.rank)
    out = x.clone()
    ours, gloo = (
        partial(STOCK_CALLS[name], x, out, group) for group in (backend_group(shared_memory), dist.group.WORLD)
    )
    gloo()
    expected = out.clone()
    return entries(ours, None, gloo, lambda _: torch.equal(out, expected), lambda: out.copy_(x))


def stock_ddp(libraries: Libraries, width: int, shared_memory: bool) -> Entries:
    """A forward and backward of torch's own DDP, on an MLP of four layers."""
    batch = pattern(32 * width, libraries.ctx.rank).view(32, width)

    def on(group: dist.ProcessGroup) -> Run:
        torch.manual_seed(0)
        layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4)))
        model = torch.nn.parallel.DistributedDataParallel(layers, process_group=group)

        def step() -> torch.Tensor:
            model.zero_grad()
            model(batch).mean().backward()
            return layers[0].weight.grad

        return step

    gloo = on(dist.group.WORLD)
    expected = gloo().clone()
    return entries(on(backend_group(shared_memory)), None, gloo, partial(torch.allclose, expected))


def backend_rows(shared_memory: bool) -> list[Row]:
    targets = {("all_reduce", 8): {"gloo": 15}, ("all_reduce", 64 * MB): {"gloo": 2.5}} if shared_memory else {}
    rows = [
        Row(
            f"dist.{name}, {size_name(nbytes)}",
            partial(stock_call, nbytes=nbytes, name=name, shared_memory=shared_memory),
            targets.get((name, nbytes), {}),
        )
        for name in STOCK_CALLS
        for nbytes in (8, MB, 64 * MB)
    ]
    ddp = partial(stock_ddp, shared_memory=shared_memory)
    return [
        *rows,
        Row("a step of DDP, 66 kB", partial(ddp, width=64)),
        Row("a step of DDP, 17 MB", partial(ddp, width=1024)),
    ]


BACKEND_TABLES = {
    "The backend": backend_rows(shared_memory=True),
    "The backend, over gloo": backend_rows(shared_memory=False),
}
