"""Differentiable collectives, against one process that computes every rank's loss."""

from __future__ import annotations

import dataclasses
import functools
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from torch.distributed import ReduceOp
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dualplane as dp
from dualplane.context import communicator_of
from dualplane.errors import UsageError
from dualplane.testing._processes import run_ranks

WORLDS = [1, 2, 3]
LOCAL_OPS = {"sum": torch.sum, "mean": torch.mean, "min": torch.amin, "max": torch.amax, "prod": torch.prod}


def leaf(ctx, data, dtype=torch.float64):
    return torch.tensor(data, dtype=dtype, device=ctx.device, requires_grad=True)


def random(ctx, seed, *shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed)).to(ctx.device)


def cases(ctx, dtype):
    """Name, each rank's input shapes, the call on one rank's inputs, and the same for all ranks in one process."""
    ranks, grad = range(ctx.world_size), dp.autograd
    last = ranks[-1]
    yield (
        "all_gather",
        lambda rank: [(rank, 2)],
        lambda mine: grad.all_gather(ctx, mine[0].t()),
        lambda everyone, rank: [theirs[0].t() for theirs in everyone],
    )
    yield (
        "all_to_all",
        lambda rank: [(rank + dst, 2) for dst in ranks],
        lambda mine: grad.all_to_all(ctx, [piece.t() for piece in mine]),
        lambda everyone, rank: [theirs[rank].t() for theirs in everyone],
    )
    yield (
        "broadcast",
        lambda rank: [(2, 1 + rank)],
        lambda mine: [grad.broadcast(ctx, mine[0].t().conj(), src=last)],
        lambda everyone, rank: [everyone[last][0].t().conj()],
    )
    yield (
        "scaled all_reduce",
        lambda rank: [(2, 2)],
        lambda mine: [grad.all_reduce(ctx, mine[0].t(), op="mean", scale=ctx.rank + 0.5)],
        lambda everyone, rank: [torch.stack([(src + 0.5) * everyone[src][0].t() for src in ranks]).mean(0)],
    )
    for op, local in LOCAL_OPS.items():
        if dtype.is_complex and op in ("min", "max"):
            continue
        yield (
            f"all_reduce {op}",
            lambda rank: [(2, 2), (), (0, 3)],
            lambda mine, op=op: grad.all_reduce(ctx, [mine[0].t(), *mine[1:]], op=op),
            lambda everyone, rank, local=local: [
                local(torch.stack(shares), 0) for shares in zip(*([x.t(), *rest] for x, *rest in everyone), strict=True)
            ],
        )
        yield (
            f"reduce_scatter {op}",
            lambda rank: [(2 - dst, 2) for dst in ranks],
            lambda mine, op=op: [grad.reduce_scatter(ctx, [piece.t() for piece in mine], op=op)],
            lambda everyone, rank, local=local: [local(torch.stack([theirs[rank].t() for theirs in everyone]), 0)],
        )


def loss_of(ctx, outputs, rank):
    """A loss whose gradients are transposed. Rank 1's is linear, so its second pass has a different graph."""
    total = 0
    for i, output in enumerate(outputs):
        flipped = output.t()
        weighted = flipped * random(ctx, 100 * rank + i, *flipped.shape, dtype=output.dtype)
        total = total + (weighted if rank == 1 else weighted**3).sum().real
    return total


def two_orders(loss, inputs):
    first = torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
    penalty = sum((g * g.conj() * x.conj() * x).sum().real for g, x in zip(first, inputs, strict=True))
    return first, torch.autograd.grad(penalty, inputs, materialize_grads=True)


def _against_one_process(ctx, dtype):
    ranks = range(ctx.world_size)
    for name, shapes, call, reference in cases(ctx, dtype):
        everyone = [
            [random(ctx, 10 * rank + i, *shape, dtype=dtype).requires_grad_() for i, shape in enumerate(shapes(rank))]
            for rank in ranks
        ]
        inputs, mine = [x for theirs in everyone for x in theirs], everyone[ctx.rank]
        own = slice(ctx.rank * len(mine), (ctx.rank + 1) * len(mine))
        first, second = two_orders(sum(loss_of(ctx, reference(everyone, rank), rank) for rank in ranks), inputs)
        outputs = call(mine)
        assert_close(outputs, reference(everyone, ctx.rank), msg=lambda text, name=name: f"{name}: {text}")
        got = two_orders(loss_of(ctx, outputs, ctx.rank), mine)
        assert_close(got, (first[own], second[own]), msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=["real", "complex"])
@pytest.mark.parametrize("world_size", WORLDS)
def test_values_and_two_orders_of_gradients_equal_one_process(world_size, dtype):
    dp.testing.spawn(_against_one_process, world_size, dtype)


def _in_a_subgroup(ctx):
    with ctx.split(ctx.rank % 2, key=-ctx.rank) as part:
        _against_one_process(part, torch.float64)


def test_subgroups():
    dp.testing.spawn(_in_a_subgroup, 3)


class Pick(torch.autograd.Function):
    """This rank's row of a tensor that every rank holds. With `Collect`, it lets gradcheck run in lockstep."""

    @staticmethod
    def forward(node, ctx, rows):
        node.ctx = ctx
        return rows[ctx.rank].clone()

    @staticmethod
    def backward(node, grad):
        return None, Collect.apply(node.ctx, grad)


class Collect(torch.autograd.Function):
    @staticmethod
    def forward(node, ctx, row):
        node.ctx = ctx
        return torch.stack(ctx.all_gather(row))

    @staticmethod
    def backward(node, grad):
        return None, Pick.apply(node.ctx, grad)


def _gradcheck(ctx, dtype):
    calls = [
        lambda x: torch.cat(dp.autograd.all_gather(ctx, x[: ctx.rank * 2])),
        lambda x: torch.stack(dp.autograd.all_to_all(ctx, list(x))),
        lambda x: dp.autograd.broadcast(ctx, x, src=1),
        lambda x: dp.autograd.all_reduce(ctx, x, scale=2.0 - ctx.rank),
    ]
    for op in ["mean", "prod"] if dtype.is_complex else LOCAL_OPS:
        calls.append(functools.partial(dp.autograd.all_reduce, ctx, op=op))
        calls.append(lambda x, op=op: dp.autograd.reduce_scatter(ctx, list(x), op=op))
    rows = random(ctx, 0, 2, 2, dtype=dtype).requires_grad_()
    for call in calls:

        def whole(rows, call=call):
            return Collect.apply(ctx, call(Pick.apply(ctx, rows)))

        torch.manual_seed(0)
        assert torch.autograd.gradcheck(whole, rows, check_undefined_grad=False)
        assert torch.autograd.gradgradcheck(whole, rows, check_undefined_grad=False, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=["real", "complex"])
def test_gradcheck(dtype):
    dp.testing.spawn(_gradcheck, 2, dtype)


def transposed_tensors(ctx):
    """A founding case: a transposed input to all_gather, and a transposed gradient into reduce_scatter."""
    c = torch.tensor([[1.0, 2.0], [3.0, 4.0]], dtype=torch.float64, device=ctx.device)
    x = (c + 10 * ctx.rank).requires_grad_()
    gathered = dp.autograd.all_gather(ctx, x.t())
    assert [part.tolist() for part in gathered] == [[[1, 3], [2, 4]], [[11, 13], [12, 14]]]
    (sum(gathered).t() * c).sum().backward()
    assert x.grad.tolist() == [[2, 4], [6, 8]]

    pieces = [(c * (dst + 1)).requires_grad_() for dst in range(2)]
    mine = dp.autograd.reduce_scatter(ctx, pieces)
    assert_close(mine, 2 * (ctx.rank + 1) * c)
    (mine.t() * c * (ctx.rank + 1)).sum().backward()
    assert [piece.grad.tolist() for piece in pieces] == [[[1, 3], [2, 4]], [[2, 6], [4, 8]]]


def test_transposed_tensors():
    dp.testing.spawn(transposed_tensors, 2)


def _known_gradients(ctx):
    def gradient(data, call, dtype=torch.float64):
        x = leaf(ctx, data[ctx.rank], dtype)
        call(x).sum().backward()
        return x.grad.item()

    def reduced(op):
        return functools.partial(dp.autograd.all_reduce, ctx, op=op)

    return {
        "mean": gradient([2, 3], reduced("mean")),
        "max": gradient([2, 3], reduced("max")),
        "prod": gradient([2, 3], reduced("prod")),
        "ReduceOp.AVG": gradient([2, 3], reduced(ReduceOp.AVG)),
        "ReduceOp.PRODUCT": gradient([2, 3], reduced(ReduceOp.PRODUCT)),
        "prod with a zero": gradient([0, 3], reduced("prod")),
        "tied min": gradient([2, 2], reduced("min")),
        "half prod": gradient([2, 3], reduced("prod"), torch.float16),
        "weighted gather": gradient([2, 3], lambda x: (ctx.rank + 1) * sum(dp.autograd.all_gather(ctx, x))),
    }


def test_known_gradients():
    first, second = dp.testing.spawn(_known_gradients, 2)
    assert {name: (first[name], second[name]) for name in first} == {
        "mean": (1, 1),
        "max": (0, 2),
        "prod": (6, 4),
        "ReduceOp.AVG": (1, 1),
        "ReduceOp.PRODUCT": (6, 4),
        "prod with a zero": (6, 0),
        "tied min": (1, 1),
        "half prod": (6, 4),
        "weighted gather": (3, 3),
    }


@dataclasses.dataclass
class Batch:
    features: dict
    labels: torch.Tensor
    weights: torch.Tensor
    name: str


def _nested(ctx):
    a, b = leaf(ctx, [1.0]), leaf(ctx, [2.0, 3.0])
    features = {"a": a, "b": (b, None)} if ctx.rank == 0 else {"b": (b, 5), "a": a}
    batch = Batch(features, torch.tensor([ctx.rank], device=ctx.device), torch.ones(1, device=ctx.device), "x")
    batches = dp.autograd.all_gather(ctx, batch)
    assert [(list(one.features), one.labels.item(), one.name) for one in batches] == [
        (["a", "b"], 0, "x"),
        (["b", "a"], 1, "x"),
    ]
    assert not any(one.weights.requires_grad for one in batches)
    sum(one.features["a"].sum() + 10 * one.features["b"][0].sum() for one in batches).backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([2], [20, 20])

    a.grad = b.grad = None
    pairs = [("a", a), ("b", b), ("count", 3), ("steps", torch.tensor(2, device=ctx.device))]
    total = dp.autograd.all_reduce(ctx, dict(pairs if ctx.rank == 0 else reversed(pairs)), op="prod")
    assert (total["count"], total["steps"].item()) == (9, 4)
    (total["a"].sum() + total["b"].sum()).backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([2], [4, 6])


def test_nested_values_keep_their_structure():
    dp.testing.spawn(_nested, 2)


def _some_need_no_gradient(ctx):
    calls = {
        "all_gather": lambda x: sum(dp.autograd.all_gather(ctx, x)),
        "all_to_all": lambda x: sum(dp.autograd.all_to_all(ctx, [x, x, x])),
        "all_reduce": lambda x: dp.autograd.all_reduce(ctx, x),
        "max": lambda x: dp.autograd.all_reduce(ctx, x, op="max"),
        "reduce_scatter": lambda x: dp.autograd.reduce_scatter(ctx, [x, x, x]),
        "broadcast": lambda x: dp.autograd.broadcast(ctx, x if ctx.rank == 2 else None, src=2),
    }
    for name, call in calls.items():
        x = torch.tensor([1.0 + ctx.rank], device=ctx.device, requires_grad=ctx.rank == 2)
        (call(x) * (ctx.rank + 1)).sum().backward()
        assert x.grad is None if ctx.rank != 2 else x.grad.item() == 6, name
        assert not call(x.detach()).requires_grad, name
        with torch.no_grad():
            assert not call(x * 1).requires_grad, name
    assert dp.autograd.all_reduce(ctx, leaf(ctx, [0.0, 1.0]), op="any").tolist() == [False, True]


def test_a_rank_whose_input_needs_no_gradient_still_takes_part():
    dp.testing.spawn(_some_need_no_gradient, 3)


def _ties_and_layouts(ctx):
    x = leaf(ctx, [1.0, 2.0])
    gathered = dp.autograd.all_gather(ctx, (x, x, x.detach()))
    sum(a.sum() + 10 * b.sum() + 100 * c.sum() for a, b, c in gathered).backward()
    assert x.grad.tolist() == [22, 22]

    a, b = leaf(ctx, [1.0]), leaf(ctx, [2.0])
    received = dp.autograd.all_to_all(ctx, [(a * 1, b * 1) if dst == ctx.rank else (a, b) for dst in range(2)])
    ((received[1 - ctx.rank][0] + received[1 - ctx.rank][1]) * 3).sum().backward()
    a.grad.zero_()
    assert b.grad.item() == 3

    table = leaf(ctx, [[1.0, 1.0], [2.0, 2.0]])
    shared = dp.autograd.all_reduce(ctx, table)
    F.embedding(torch.tensor([ctx.rank], device=ctx.device), shared, sparse=ctx.rank == 0).sum().backward()
    assert table.grad.tolist() == [[1, 1], [1, 1]]

    dense = leaf(ctx, [[0.0, 2.0], [3.0, 0.0]])
    (sum(part.to_dense() for part in dp.autograd.all_gather(ctx, dense.to_sparse())) ** 2).sum().backward()
    assert dense.grad.tolist() == [[0, 16], [24, 0]]

    y = leaf(ctx, [1.0])
    dp.autograd.all_reduce(ctx, y).mul_(3).sum().backward()
    assert y.grad.item() == 6


def test_tied_sparse_and_overwritten_tensors():
    dp.testing.spawn(_ties_and_layouts, 2)


def _contrastive(ctx, recompute):
    torch.manual_seed(0)
    encoder = torch.nn.Linear(5, 3).to(ctx.device, torch.float64)
    images, texts = random(ctx, 1, 7, 5), random(ctx, 2, 7, 5)
    targets = torch.arange(7, device=ctx.device)

    def embed(x):
        return F.normalize(encoder(x), dim=1)

    loss = F.cross_entropy(embed(images) @ embed(texts).t(), targets)
    expected = torch.autograd.grad(loss, list(encoder.parameters()))

    def my_loss():
        mine = slice(*[(0, 4), (4, 7), (7, 7)][ctx.rank])
        logits = embed(images[mine]) @ torch.cat(dp.autograd.all_gather(ctx, embed(texts[mine]))).t()
        return F.cross_entropy(logits, targets[mine], reduction="sum") / 7

    (checkpoint(my_loss, use_reentrant=False) if recompute else my_loss()).backward()
    assert_close(ctx.all_reduce(tuple(p.grad for p in encoder.parameters())), expected)


@pytest.mark.parametrize("recompute", [False, True], ids=["plain", "checkpointed"])
def test_contrastive_loss_with_a_ragged_last_batch(recompute):
    dp.testing.spawn(_contrastive, 3, recompute)


def _saved_for_backward(ctx):
    saved = []
    x = torch.ones(1000, device=ctx.device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        dp.autograd.all_gather(ctx, x)
        dp.autograd.all_reduce(ctx, x)
        linear = sum(saved)
        dp.autograd.all_reduce(ctx, x, op="prod")
    return linear, sum(saved)


def test_what_is_saved_for_backward_does_not_grow_with_the_ranks():
    assert dp.testing.spawn(_saved_for_backward, 4) == [(0, 1250)] * 4


def _skipped(ctx):
    x = leaf(ctx, [1.0])
    total = dp.autograd.all_reduce(ctx, x)
    with pytest.raises(dp.MismatchError, match=r"backward of autograd\.all_reduce") as caught:
        total.sum().backward() if ctx.rank != 1 else ctx.all_reduce([torch.ones_like(x)])
    assert caught.value.ranks == (1,)

    first, second = dp.autograd.all_gather(ctx, x), dp.autograd.all_gather(ctx, x)
    with pytest.raises(dp.MismatchError, match=r"backward of autograd\.all_gather"):
        sum(second if ctx.rank == 1 else first).sum().backward()
    assert x.grad is None

    dp.autograd.all_reduce(ctx, x).sum().backward()
    assert x.grad.item() == 3


def test_a_skipped_or_swapped_backward_is_a_mismatch_and_the_next_call_works():
    dp.testing.spawn(_skipped, 3)


def _bad_arguments(ctx):
    x = leaf(ctx, [1.0])
    cycle = [x]
    cycle.append(cycle)
    with pytest.raises(dp.EncodeError, match=r"value\['hook'\]"):
        dp.autograd.all_gather(ctx, {"x": x, "hook": (lambda: None) if ctx.rank else None})
    with pytest.raises(dp.EncodeError):
        dp.autograd.all_gather(ctx, cycle if ctx.rank else x)
    with pytest.raises(dp.MismatchError):
        dp.autograd.all_reduce(ctx, x, op="max" if ctx.rank else "sum")
    with pytest.raises(dp.DualplaneError):
        dp.autograd.all_to_all(ctx, None if ctx.rank else [x, x])
    with pytest.raises(dp.DualplaneError):
        dp.autograd.reduce_scatter(ctx, [x] if ctx.rank else [x, x])
    assert dp.autograd.all_reduce(ctx, x).item() == 2


def test_bad_arguments_on_one_rank_raise_on_all():
    dp.testing.spawn(_bad_arguments, 2)


def _meets_another_thread(ctx):
    total = dp.autograd.all_reduce(ctx, leaf(ctx, [1.0]))
    with (
        communicator_of(ctx).executor.turn,
        pytest.raises(UsageError, match=r"ctx\.split"),
    ):  # as another thread's call holds it
        total.sum().backward()


def test_a_backward_that_finds_the_context_busy_names_the_remedy():
    dp.testing.spawn(_meets_another_thread, 1)


def _dies_before_backward():
    with dp.CommContext() as ctx:
        total = dp.autograd.all_reduce(ctx, leaf(ctx, [1.0]))
        if ctx.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dp.PeerLostError) as caught:
            total.sum().backward()
        return caught.value.ranks


def test_a_death_reaches_backward_as_a_peer_lost_error():
    assert run_ranks(_dies_before_backward, 2)[0].result == (1,)
