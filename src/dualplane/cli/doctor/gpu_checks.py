"""The checks of `dualplane doctor --gpu`. Each is collective, and returns this rank's problem, or None."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dualplane import accelerator
from dualplane.config import SIZES
from dualplane.context import CommContext
from dualplane.ddp import DDP
from dualplane.elastic.items.inventory import PerRank
from dualplane.elastic.state import State
from dualplane.errors import RemoteError

_CPU = torch.device("cpu")
_RELEASE_SECONDS = 10.0
_GOOD_COMMITS = 2  # one for each slot, so that the commit behind stuck work has nothing to allocate or pin


def compare(name: str, ctx: CommContext) -> str | None:
    """Do one of the `WORK` with CPU tensors and then with GPU tensors. The results must be the same."""
    expected = WORK[name](ctx, _CPU)
    found = WORK[name](ctx, ctx.device)
    return next(_differences(found, expected, ctx.device), None)


def _differences(found: Any, expected: Any, device: torch.device, path: str = "result") -> Iterator[str]:
    if _form(found) != _form(expected):
        yield f"{path} is {_form(found)}, but on the CPU it is {_form(expected)}."
    elif isinstance(expected, dict | list):
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            yield from _differences(found[key], expected[key], device, f"{path}[{key!r}]")
    elif isinstance(expected, Tensor) and found.device != device:
        yield f"{path} is on {found.device}, and not on {device}."
    elif isinstance(expected, Tensor):
        # Only DDP's check uses float64, and only it rounds.
        is_same = torch.isclose if expected.dtype == torch.float64 else torch.eq
        if wrong := int((~is_same(found.cpu(), expected)).sum()):
            yield f"{path} differs from the CPU's in {wrong} of {expected.numel()} elements."


def _form(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, dict):
        return f"a dict of {', '.join(sorted(value))}"
    return f"a list of {len(value)}" if isinstance(value, list) else repr(value)


# Inputs. They are small whole numbers, whose sums are exact in whichever order NCCL adds them.


def _numbers(seed: int, count: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(100, (count,), generator=generator, dtype=torch.float32).to(device)


def _large(seed: int, device: torch.device) -> Tensor:
    """Too large to be packed with others, and of an odd length."""
    return _numbers(seed, SIZES.device_alone // 4 + 3, device)


def _sample(seed: int, device: torch.device, *, with_large: bool = True) -> dict[str, Tensor]:
    """Small tensors that NCCL does not take as they are, and a large one."""
    numbers = _numbers(seed, 24, device)
    sample = {
        "bool": numbers[:7] > 50,
        "int16": numbers[:5].to(torch.int16),
        "bfloat16": numbers.to(torch.bfloat16),
        "complex": torch.complex(numbers[:12], numbers[12:]).conj(),
        "scalar": numbers[0].long(),
        "empty": numbers[:0],
        "strided": numbers.view(4, 6).t()[::2],
        "channels_last": numbers.view(1, 2, 4, 3).permute(0, 3, 1, 2),
    }
    return sample | {"large": _large(seed, device)} if with_large else sample


def _one_each(ctx: CommContext, device: torch.device, large_for: int) -> list[dict[str, Tensor]]:
    """A sample for each rank. Only one has a large tensor, so that memory hardly grows with the job."""
    first = ctx.rank * ctx.world_size
    return [_sample(first + peer, device, with_large=peer == large_for) for peer in range(ctx.world_size)]


def _last(ctx: CommContext) -> int:
    return ctx.world_size - 1


def _neighbour(ctx: CommContext, step: int) -> int:
    return (ctx.rank + step) % ctx.world_size


# Work that can be done on either device


def _all_gather(ctx: CommContext, device: torch.device) -> Any:
    even = ctx.all_gather(_numbers(ctx.rank, 100, device))
    ragged = ctx.all_gather(_sample(ctx.rank, device, with_large=ctx.rank == _last(ctx)))
    return {"even": even, "ragged": ragged}


def _all_reduce(ctx: CommContext, device: torch.device) -> Any:
    total = ctx.all_reduce(_sample(ctx.rank, device))
    largest = _large(ctx.rank, device)
    ctx.all_reduce(largest, op="max", out=largest)
    return {"sum": total, "max in place": largest}


def _send_and_recv(ctx: CommContext, device: torch.device) -> Any:
    """A blocking ring. Odd ranks receive first, or all would wait to send."""
    if ctx.rank % 2 == 0:
        ctx.send(_sample(ctx.rank, device), dst=_neighbour(ctx, 1))
        return ctx.recv(src=_neighbour(ctx, -1))
    received = ctx.recv(src=_neighbour(ctx, -1))
    ctx.send(_sample(ctx.rank, device), dst=_neighbour(ctx, 1))
    return received


def _async_collectives(ctx: CommContext, device: torch.device) -> Any:
    total = ctx.all_reduce(_sample(ctx.rank, device), async_op=True)
    copy = ctx.broadcast(_sample(ctx.rank, device), async_op=True)
    return {"broadcast": copy.wait(), "all_reduce": total.wait()}


def _async_ring(ctx: CommContext, device: torch.device) -> Any:
    receiving = ctx.recv(src=_neighbour(ctx, -1), async_op=True)
    ctx.send(_sample(ctx.rank, device), dst=_neighbour(ctx, 1), async_op=True).wait()
    return receiving.wait()


def _ddp_steps(ctx: CommContext, device: torch.device) -> Any:
    """Two steps, since DDP lays its buckets out anew after the first. In float64, which TF32 leaves alone."""
    module = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).double()
    for parameter in module.parameters():
        parameter.detach().copy_(_numbers(ctx.rank, parameter.numel(), _CPU).view_as(parameter) / 100 - 0.5)
    model = DDP(ctx, module.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batch = _numbers(ctx.rank, 32, device).view(4, 8).double() / 100
    for _ in range(2):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return {name: parameter.detach() for name, parameter in module.named_parameters()}


def _commit_and_rollback(ctx: CommContext, device: torch.device) -> Any:
    replica = _large(ctx.rank, device)
    # A State is known by its items' names, so each device's has names of its own.
    state = State(ctx, {f"replica_{device.type}": replica, "own": PerRank(_numbers(ctx.rank, 100, device))})
    state.sync()
    replica += 1
    state.own += 1
    state.commit()
    replica.zero_()
    state.own.zero_()
    state.rollback()
    return {"commits": state.commits, "replica": replica, "own": state.own}


WORK: dict[str, Callable[[CommContext, torch.device], Any]] = {
    "broadcast": lambda ctx, device: ctx.broadcast(_sample(ctx.rank, device), src=_last(ctx)),
    "all_gather": _all_gather,
    "gather": lambda ctx, device: ctx.gather(_sample(ctx.rank, device, with_large=ctx.rank == _last(ctx))),
    "scatter": lambda ctx, device: ctx.scatter(_one_each(ctx, device, large_for=_last(ctx)) if ctx.rank == 0 else None),
    "all_to_all": lambda ctx, device: ctx.all_to_all(_one_each(ctx, device, large_for=_neighbour(ctx, 1))),
    "all_reduce": _all_reduce,
    "reduce": lambda ctx, device: ctx.reduce(_sample(ctx.rank, device), dst=_last(ctx)),
    "reduce_scatter": lambda ctx, device: ctx.reduce_scatter(_one_each(ctx, device, large_for=_last(ctx))),
    "send and recv": _send_and_recv,
    "async collectives": _async_collectives,
    "async ring": _async_ring,
    "DDP": _ddp_steps,
    "commit": _commit_and_rollback,
}

# The abort


class _DeliberateFault(Exception):
    """The exception with which the last rank ends the context."""


def abort(open_context: Callable[[], CommContext]) -> str | None:
    """Fail a context, with a commit behind stuck NCCL work. A new one must work, and resume from before that commit."""
    problem = _fail(open_context())
    with open_context() as ctx:
        weight = torch.zeros_like(_large(0, ctx.device))
        commits = State(ctx, {"weight": nn.Parameter(weight)}).sync().commits
        found = {"commits": commits, "weight": weight, "sum": ctx.all_reduce(_large(ctx.rank, ctx.device))}
        total = ctx.all_reduce(_large(ctx.rank, _CPU))
        expected = {"commits": _GOOD_COMMITS, "weight": _GOOD_COMMITS * total, "sum": total}
        return problem or next(_differences(found, expected, ctx.device, "after the abort, result"), None)


def _fail(ctx: CommContext) -> str | None:
    """Make the good commits and the doomed one, and end the context. Any error but the expected one is raised."""
    try:
        with ctx:
            weight = torch.zeros_like(_large(0, ctx.device))
            state = State(ctx, {"weight": nn.Parameter(weight)})
            state.sync()
            for _ in range(_GOOD_COMMITS):
                weight += ctx.all_reduce(_large(ctx.rank, ctx.device))
                state.commit()
            state.rollback()  # It waits until the last commit is sealed.
            if ctx.world_size > 1 and ctx.data_group is not ctx.control_group:
                _launch_stuck_work(ctx, weight)
                state.commit()
            end = accelerator.record_event(ctx.device, for_host=True)
            start = time.monotonic()
            ctx.barrier()
            if ctx.rank == _last(ctx):
                raise _DeliberateFault
            accelerator.wait_for(end)  # as `loss.item()` would
            ctx.barrier()
        return f"the fault of rank {_last(ctx)} raised no error."
    except _DeliberateFault:
        pass
    except RemoteError as error:
        if error.ranks != (_last(ctx),) or _DeliberateFault.__name__ not in str(error):
            raise
    accelerator.wait_for(end)
    seconds = time.monotonic() - start
    return f"the GPU was released only after {seconds:.0f} s." if seconds > _RELEASE_SECONDS else None


def _launch_stuck_work(ctx: CommContext, weight: Tensor) -> None:
    """The last rank reduces in another group than the rest, so that every rank's kernel waits for ever."""
    for group in (ctx.data_group, dist.group.WORLD):
        dist.all_reduce(weight.clone(), group=group)  # The first launch of a kind blocks the host, to connect.
    accelerator.wait_for_all_streams(ctx.device)
    dist.all_reduce(weight, group=dist.group.WORLD if ctx.rank == _last(ctx) else ctx.data_group)
