"""The rows of speed.py: each job as dualplane, MPI and torch.distributed on gloo would ordinarily do it.

Whatever a program could prepare once, such as a numpy view for MPI, is prepared off the clock. Where dualplane returns
a new tensor, the others allocate theirs too.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from harness import OURS, Entry, release_memory

import dualplane as dp

KB = 1000
MB = 1000 * KB
SIZES = (8, 64, 256, KB, 4 * KB, 16 * KB, 64 * KB, 256 * KB, MB, 4 * MB, 10 * MB, 64 * MB, 256 * MB)
FLOATS = 256 * MB // 4
PERIOD = 251  # of the tensors' contents: a prime, so that a misplaced piece shows

Entries = dict[str, Entry]
Run = Callable[[], Any]


class Libraries(NamedTuple):
    """A rank's way into each library. torch.distributed needs none."""

    ctx: dp.CommContext
    plain: dp.CommContext  # without shared memory
    mpi: Any = None  # mpi4py's MPI module, unless MPI sits out


class Row(NamedTuple):
    """One job. Its data is built only if it runs."""

    name: str
    build: Callable[[Libraries], Entries]
    targets: Mapping[str, float] = MappingProxyType({})
    peaks: tuple[str, ...] = ()  # whose peak memory to measure; ours should not exceed that of a peer named here


@dataclass
class Detection:
    id: int
    text: str
    box: tuple[float, float, float, float]


def entries(ours: Run, mpi: Run | None, gloo: Run, check: Callable[[Any], bool], reset: Run | None = None) -> Entries:
    runs = {OURS: ours, "MPI": mpi, "gloo": gloo}
    return {name: Entry(run, check, reset) for name, run in runs.items() if run}


def mpi_world(libraries: Libraries) -> Any:
    return libraries.mpi and libraries.mpi.COMM_WORLD


def without_shared_memory(build: Callable[[Libraries], Entries]) -> Callable[[Libraries], Entries]:
    def over_gloo(libraries: Libraries) -> Entries:
        built = build(libraries._replace(ctx=libraries.plain))
        return {name: built[name] for name in (OURS, "gloo")}

    return over_gloo


# Python values


def metrics(rank: int) -> dict[str, Any]:
    return {"step": 1200, "loss": 0.25 + rank, "lr": 3e-4, "phase": "train", "done": False}


def records(rank: int, kind: Callable[..., Any] = dict) -> list[Any]:
    ids = range(50_000 * rank, 50_000 * (rank + 1))
    return [kind(id=i, text=f"sample {i}", box=(i + 0.25, i + 0.5, i + 32.25, i + 64.5)) for i in ids]


def small_arrays(rank: int) -> list[np.ndarray]:
    generator = np.random.default_rng(rank)
    return [generator.random((1 + index % 4, 4), dtype=np.float32) for index in range(20_000)]


def same_arrays(got: list[list[np.ndarray]], expected: list[list[np.ndarray]]) -> bool:
    described = ([[(a.dtype, a.shape, a.tobytes()) for a in part] for part in parts] for parts in (got, expected))
    mine, theirs = described
    return mine == theirs


def state_dict(count: int, floats: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {f"layers.{index}.weight": torch.rand(floats, generator=generator) for index in range(count)}


def same_tensors(expected: dict[str, torch.Tensor]) -> Callable[[Any], bool]:
    return lambda got: got.keys() == expected.keys() and all(torch.equal(got[key], expected[key]) for key in got)


def stock_all_gather(value: Any) -> list[Any]:
    dist.all_gather_object(gathered := [None] * dist.get_world_size(), value)
    return gathered


def stock_broadcast(value: Any) -> Any:
    dist.broadcast_object_list(box := [value], 0)
    return box[0]


def barrier(libraries: Libraries) -> Entries:
    ctx, mpi = libraries.ctx, mpi_world(libraries)
    return entries(ctx.barrier, mpi and mpi.Barrier, dist.barrier, lambda got: got is None)


def all_gather_values(
    libraries: Libraries,
    make: Callable[[int], Any],
    same: Callable[[Any, Any], bool] = lambda got, expected: got == expected,
    reset: Run | None = gc.collect,  # or one library would pay for a collection that another made due
) -> Entries:
    ctx, mpi = libraries.ctx, mpi_world(libraries)
    everyones = [make(rank) for rank in range(ctx.world_size)]
    mine = make(ctx.rank)
    return entries(
        lambda: ctx.all_gather(mine),
        lambda: mpi.allgather(mine),
        lambda: stock_all_gather(mine),
        lambda got: same(got, everyones),
        reset,
    )


def broadcast_metrics(libraries: Libraries) -> Entries:
    ctx, mpi = libraries.ctx, mpi_world(libraries)
    mine = metrics(ctx.rank)
    return entries(
        lambda: ctx.broadcast(mine), lambda: mpi.bcast(mine), lambda: stock_broadcast(mine), metrics(0).__eq__
    )


def all_reduce_int(libraries: Libraries) -> Entries:
    ctx, mpi = libraries.ctx, mpi_world(libraries)
    mine = 1000 + ctx.rank
    total = sum(range(1000, 1000 + ctx.world_size))

    def stock() -> int:
        dist.all_reduce(tensor := torch.tensor(mine))
        return tensor.item()

    return entries(lambda: ctx.all_reduce(mine), lambda: mpi.allreduce(mine), stock, lambda got: got == total)


def all_reduce_scalars(libraries: Libraries, count: int, stacked: bool) -> Entries:
    ctx = libraries.ctx
    scalars = {f"metric{index}": torch.tensor(float(index)) for index in range(count)}

    def one_by_one() -> dict[str, torch.Tensor]:
        sums = {name: tensor.clone() for name, tensor in scalars.items()}
        for tensor in sums.values():
            dist.all_reduce(tensor)
        return sums

    def as_one() -> dict[str, torch.Tensor]:
        dist.all_reduce(sums := torch.stack(list(scalars.values())))
        return dict(zip(scalars, sums.unbind(), strict=True))

    check = same_tensors({name: tensor * ctx.world_size for name, tensor in scalars.items()})
    return entries(lambda: ctx.all_reduce(scalars), None, as_one if stacked else one_by_one, check)


def broadcast_state(libraries: Libraries, count: int, floats: int, reset: Run = gc.collect) -> Entries:
    ctx = libraries.ctx
    state = state_dict(count, floats)
    value = state if ctx.rank == 0 else None
    if libraries.mpi:
        from mpi4py.util import pkl5

        mpi = pkl5.Intracomm(mpi_world(libraries))
    runs = entries(
        lambda: ctx.broadcast(value), lambda: mpi.bcast(value), lambda: stock_broadcast(value), same_tensors(state)
    )
    return {name: entry._replace(reset=reset, repeatable=False) for name, entry in runs.items()}


def broadcast_state_in_a_loop(libraries: Libraries) -> Entries:
    """A call's memory has just been freed by the one before. That is nothing to the pickles' seconds."""
    runs = broadcast_state(libraries, 400, FLOATS // 400)
    return runs | {OURS: runs[OURS]._replace(reset=runs[OURS].run)}


def broadcast_state_in_place(libraries: Libraries, flat: bool) -> Entries:
    """The others send one flat tensor of the same size, or make a call for each tensor."""
    ctx, mpi = libraries.ctx, mpi_world(libraries)
    state = state_dict(400, FLOATS // 400)
    out = {name: tensor.clone() for name, tensor in state.items()}
    views = [tensor.numpy() for tensor in out.values()]

    def clear() -> None:
        for tensor in out.values() if ctx.rank else ():
            tensor.zero_()

    runs = entries(
        lambda: ctx.broadcast(out, out=out),
        lambda: [mpi.Bcast(view) for view in views],
        lambda: [dist.broadcast(tensor, 0) for tensor in out.values()],
        lambda _: same_tensors(state)(out),
        clear,
    )
    return broadcast_in_place(libraries, 4 * FLOATS) | {OURS: runs[OURS]} if flat else runs


# Tensors


def pattern(count: int, *ranks: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The sum of those ranks' tensors. They hold small whole numbers, so that it is exact in any order and dtype."""
    period = sum(torch.randint(1, 16, (PERIOD,), generator=torch.Generator().manual_seed(rank)) for rank in ranks)
    return period.to(dtype).repeat(count // PERIOD + 1)[:count]


def in_place(x: torch.Tensor, expected: torch.Tensor, ours: Run, mpi: Run | None, gloo: Run) -> Entries:
    first = x.clone()
    return entries(ours, mpi, gloo, lambda _: torch.equal(x, expected), lambda: x.copy_(first))


def broadcast_in_place(libraries: Libraries, nbytes: int) -> Entries:
    ctx, mpi = libraries.ctx, mpi_world(libraries)
    x = pattern(nbytes // 4, ctx.rank)
    view = x.numpy()
    runs = lambda: ctx.broadcast(x, out=x), lambda: mpi.Bcast(view), lambda: dist.broadcast(x, 0)
    return in_place(x, pattern(len(x), 0), *runs)


def broadcast_and_back(libraries: Libraries, nbytes: int) -> Entries:
    """With one root, MPI's small broadcasts overlap, since the root does not wait. These cannot."""
    ctx, mpi = libraries.ctx, mpi_world(libraries)
    x = pattern(nbytes // 4, ctx.rank)
    view = x.numpy()
    return in_place(
        x,
        pattern(len(x), 0),
        lambda: (ctx.broadcast(x, out=x), ctx.broadcast(x, src=1, out=x)),
        lambda: (mpi.Bcast(view), mpi.Bcast(view, 1)),
        lambda: (dist.broadcast(x, 0), dist.broadcast(x, 1)),
    )


def all_reduce_in_place(libraries: Libraries, nbytes: int, form: str = "sum") -> Entries:
    ctx, mpi = libraries.ctx, mpi_world(libraries)
    size = ctx.world_size
    dtype = torch.bfloat16 if form == "bfloat16" else torch.float32
    x = pattern(nbytes // dtype.itemsize, ctx.rank, dtype=dtype)
    total = pattern(len(x), *range(size), dtype=dtype)
    if form == "bfloat16":  # which MPI and numpy lack
        return in_place(x, total, lambda: ctx.all_reduce(x, out=x), None, lambda: dist.all_reduce(x))
    view = x.numpy()
    same = mpi and libraries.mpi.IN_PLACE
    runs = {
        "sum": (lambda: ctx.all_reduce(x, out=x), lambda: mpi.Allreduce(same, view), lambda: dist.all_reduce(x)),
        "mean": (
            lambda: ctx.all_reduce(x, op="mean", out=x),
            lambda: (mpi.Allreduce(same, view), np.divide(view, size, out=view)),
            lambda: (dist.all_reduce(x), x.div_(size)),
        ),
        "async": (
            lambda: ctx.all_reduce(x, out=x, async_op=True).wait(),
            lambda: mpi.Iallreduce(same, view).Wait(),
            lambda: dist.all_reduce(x, async_op=True).wait(),
        ),
    }
    return in_place(x, total / size if form == "mean" else total, *runs[form])


def round_trip(libraries: Libraries, nbytes: int) -> Entries:
    """From rank 0 to rank 1, and back into another tensor."""
    ctx, mpi = libraries.ctx, mpi_world(libraries)
    x = pattern(nbytes // 4, 0)
    y = torch.empty_like(x)
    x_view = x.numpy()
    y_view = y.numpy()
    first = (
        lambda: (ctx.send(x, dst=1), ctx.recv(src=1, out=y)),
        lambda: (mpi.Send(x_view, 1), mpi.Recv(y_view, 1)),
        lambda: (dist.send(x, 1), dist.recv(y, 1)),
    )
    second = (
        lambda: (ctx.recv(src=0, out=y), ctx.send(y, dst=0)),
        lambda: (mpi.Recv(y_view, 0), mpi.Send(y_view, 0)),
        lambda: (dist.recv(y, 0), dist.send(y, 0)),
    )
    runs = {0: first, 1: second}.get(ctx.rank, [lambda: None] * 3)
    return entries(*runs, lambda _: ctx.rank > 1 or torch.equal(x, y), y.zero_)


def new_result(libraries: Libraries, call: str, nbytes: int) -> Entries:
    """A call that returns new tensors. Each rank puts in `nbytes`; MPI's result is a numpy array."""
    ctx, mpi = libraries.ctx, mpi_world(libraries)
    rank = ctx.rank
    size = ctx.world_size
    part = max(nbytes // 4 // size, 1)
    count = part * size
    x = pattern(count, rank)
    view = x.numpy()
    parts = list(x.chunk(size))
    everyones = torch.stack([pattern(count, other) for other in range(size)])
    mine = everyones[:, rank * part : (rank + 1) * part]
    at_root = int(rank == 0)

    def by_mpi(fill: Callable[[Any, Any], Any], length: int) -> Run:
        def run() -> np.ndarray:
            fill(view, out := np.empty(length, np.float32))
            return out

        return run

    def by_gloo(fill: Callable[[torch.Tensor], Any], *shape: int) -> Run:
        def run() -> torch.Tensor:
            fill(out := torch.empty(shape))
            return out

        return run

    # dualplane's call, MPI's method, gloo's call, and the result
    ours, method, gloo, expected = {
        "all_reduce": (
            lambda: ctx.all_reduce(x),
            "Allreduce",
            by_gloo(lambda out: dist.all_reduce(out.copy_(x)), count),
            everyones.sum(0),
        ),
        "all_gather": (
            lambda: ctx.all_gather(x),
            "Allgather",
            by_gloo(lambda out: dist.all_gather(list(out), x), size, count),
            everyones,
        ),
        "reduce_scatter": (
            lambda: ctx.reduce_scatter(parts),
            "Reduce_scatter_block",
            by_gloo(lambda out: dist.reduce_scatter(out, parts), part),
            mine.sum(0),
        ),
        "all_to_all": (
            lambda: ctx.all_to_all(parts),
            "Alltoall",
            by_gloo(lambda out: dist.all_to_all_single(out, x), count),
            mine,
        ),
        "reduce": (
            lambda: ctx.reduce(x),
            "Reduce",
            by_gloo(lambda out: dist.reduce(out.copy_(x), 0), count),
            everyones.sum(0)[: count * at_root],
        ),
        "gather": (
            lambda: ctx.gather(x),
            "Gather",
            by_gloo(lambda out: dist.gather(x, list(out) if at_root else None), size * at_root, count),
            everyones[: size * at_root],
        ),
        "scatter": (
            lambda: ctx.scatter(parts),
            "Scatter",
            by_gloo(lambda out: dist.scatter(out, parts if at_root else None), part),
            mine[0],
        ),
    }[call]

    def check(got: Any) -> bool:
        if not expected.numel():
            return True  # only the root gets a result
        whole = torch.cat(got) if isinstance(got, list) else torch.as_tensor(got)
        return torch.equal(whole.flatten(), expected.flatten())

    return entries(ours, mpi and by_mpi(getattr(mpi, method), expected.numel()), gloo, check)


# The tables


def size_name(nbytes: int) -> str:
    return f"{nbytes // MB} MB" if nbytes >= MB else f"{nbytes // KB} kB" if nbytes >= KB else f"{nbytes} B"


def in_place_name(call: str, nbytes: int) -> str:
    return f"{call} in place, {size_name(nbytes)}"


def in_place_row(call: str, nbytes: int) -> Row:
    build = broadcast_in_place if call == "broadcast" else all_reduce_in_place
    targets = {"MPI": 2.0 if call == "all_reduce" and nbytes >= 10 * MB else 1.0}
    largest = nbytes == SIZES[-1]
    if call == "all_reduce" and largest:
        targets["gloo"] = 3.5
    return Row(in_place_name(call, nbytes), partial(build, nbytes=nbytes), targets, (OURS,) if largest else ())


def at_sizes(name: str, build: Callable[..., Entries], *sizes: int) -> list[Row]:
    return [Row(f"{name}, {size_name(nbytes)}", partial(build, nbytes=nbytes)) for nbytes in sizes]


def many_values(name: str, **how: Any) -> Row:
    return Row(f"all_gather of {name}", partial(all_gather_values, **how), {"gloo": 1}, (OURS, "gloo"))


all_gather_metrics = partial(all_gather_values, make=metrics, reset=None)

TABLES = {
    "Python values": [
        Row("barrier", barrier, {"MPI": 1}),
        Row("all_gather of a 5-key dict", all_gather_metrics, {"MPI": 1}),
        Row("all_reduce of a Python int", all_reduce_int, {"MPI": 1}),
        many_values("50,000 records", make=records),
        many_values("50,000 dataclasses", make=partial(records, kind=Detection)),
        many_values("20,000 small arrays", make=small_arrays, same=same_arrays),
        Row("broadcast of 5,000 tiny tensors", partial(broadcast_state, count=5000, floats=4), {"gloo": 40}),
    ],
    "One tensor": [in_place_row(call, nbytes) for call in ("broadcast", "all_reduce") for nbytes in SIZES],
    "Dicts": [
        Row("broadcast of a 5-key dict", broadcast_metrics),
        Row("all_reduce of 10 scalars (gloo: ten calls)", partial(all_reduce_scalars, count=10, stacked=False)),
        Row("all_reduce of 10 scalars (gloo: stacked)", partial(all_reduce_scalars, count=10, stacked=True)),
        Row("all_reduce of 5,000 scalars (gloo: stacked)", partial(all_reduce_scalars, count=5000, stacked=True)),
        Row("broadcast of 256 MB in 400 tensors, in a loop", broadcast_state_in_a_loop),
        Row(
            "broadcast of 256 MB in 400 tensors, into idle memory",
            partial(broadcast_state, count=400, floats=FLOATS // 400, reset=release_memory),
            peaks=(OURS,),
        ),
        Row("broadcast of 400 tensors with `out=` (others: 400 calls)", partial(broadcast_state_in_place, flat=False)),
        Row("broadcast of 400 tensors with `out=` (others: flat)", partial(broadcast_state_in_place, flat=True)),
    ],
    "Other calls": [
        *at_sizes("broadcast and back", broadcast_and_back, 8),
        *at_sizes("send and recv, there and back", round_trip, 8, 64 * KB, 10 * MB),
        *at_sizes("all_reduce of bfloat16", partial(all_reduce_in_place, form="bfloat16"), KB, 10 * MB),
        *at_sizes("all_reduce, mean", partial(all_reduce_in_place, form="mean"), KB, 10 * MB),
        *at_sizes("all_reduce, async", partial(all_reduce_in_place, form="async"), KB, 10 * MB),
        *at_sizes("all_reduce to a new tensor", partial(new_result, call="all_reduce"), 8, 64 * KB, 10 * MB, 100 * MB),
        *at_sizes("all_gather", partial(new_result, call="all_gather"), 8, 64 * KB, 10 * MB, 100 * MB),
        *at_sizes("reduce_scatter", partial(new_result, call="reduce_scatter"), 8, 64 * KB, 10 * MB),
        *at_sizes("all_to_all", partial(new_result, call="all_to_all"), 8, 64 * KB, 10 * MB),
        *at_sizes("reduce", partial(new_result, call="reduce"), 8, 10 * MB),
        *at_sizes("gather", partial(new_result, call="gather"), 8, 10 * MB),
        *at_sizes("scatter", partial(new_result, call="scatter"), 8, 10 * MB),
    ],
    "Without shared memory": [
        Row("barrier", without_shared_memory(barrier)),
        Row("all_gather of a 5-key dict", without_shared_memory(all_gather_metrics)),
        *(
            Row(in_place_name(call, nbytes), without_shared_memory(partial(build, nbytes=nbytes)))
            for call, build in {"broadcast": broadcast_in_place, "all_reduce": all_reduce_in_place}.items()
            for nbytes in (8, 64 * KB, 10 * MB)
        ),
        Row(
            "broadcast of 400 tensors with `out=` (gloo: flat)",
            without_shared_memory(partial(broadcast_state_in_place, flat=True)),
        ),
    ],
}
