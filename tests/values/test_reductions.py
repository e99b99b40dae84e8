"""The rules of reductions at their edges: NaN, overflow, rounding, Python numbers, numpy, and refusals."""

import collections
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from tests.support.setups import on
from tests.support.tensors import FLOATS, assert_same, bits_of, portrait
from tests.values.reference import assert_equal

PAIRS = ("shm-2", "gloo-2", "nccl-2")
TRIOS = ("shm-3", "nccl-3")
NAN, INF = math.nan, math.inf


def known_failures_of_stock_torch(ctx):
    r = ctx.rank

    def tensor(data, dtype=None):
        return torch.tensor(data, dtype=dtype).to(ctx.device)

    matrix = tensor([[0, 1], [2, 3]]) + 10 * r
    ctx.all_reduce(matrix[:, 0], out=matrix[:, 0])
    assert matrix.tolist() == [[10, 1 + 10 * r], [14, 3 + 10 * r]]

    image = tensor([0, 1, 2, 3]).view(1, 2, 1, 2).contiguous(memory_format=torch.channels_last)
    ctx.broadcast(image, out=(flat := tensor([9] * 4).view(1, 2, 1, 2)))
    assert flat.view(-1).tolist() == [0, 1, 2, 3]

    with pytest.raises(dp.MismatchError, match="int32"):
        ctx.broadcast(tensor([1.0, 2.0]), out=tensor([0, 0], torch.int32) if r else None)

    for dtype in (torch.float8_e4m3fn, torch.uint16, torch.uint32, torch.int16):
        assert_same(ctx.all_gather({"x": tensor([r + 1], dtype)}), [{"x": tensor([n], dtype)} for n in (1, 2)])
    assert_same(ctx.all_reduce(tensor(2 + 2 * r), op="mean"), tensor(3.0, torch.float64))
    assert_same(ctx.all_reduce(tensor([40000], torch.float16), op="mean"), tensor([40000], torch.float16))
    assert_same(ctx.all_reduce(tensor([1 + 2j]).conj()), tensor([2 - 4j]))

    ragged = [[tensor(range(6)).view(2, 3), tensor([1])], [tensor(range(6)).view(3, 2), tensor([1, 2])]]
    assert_same(ctx.all_gather(ragged[r]), ragged)
    pieces = [tensor([7.0] * (r + peer)) for peer in range(2)]
    assert_same(ctx.all_to_all(pieces), pieces)
    assert_same(ctx.reduce_scatter([tensor(1 + r), tensor(10 + r)]), tensor([3, 21][r]))
    assert_same(
        ctx.all_reduce({"b": 100, "a": 1} if r else {"a": 1, "b": 100}), {"b": 200, "a": 2} if r else {"a": 2, "b": 200}
    )


@on(*PAIRS)
def test_what_stock_torch_gets_wrong(ranks):
    ranks(known_failures_of_stock_torch)


def propagates_nan(ctx):
    """Rank r has a NaN at place r, of either sign. Then come infinities, and ordinary numbers."""
    size = ctx.world_size
    mine = [(-NAN if place % 2 else NAN) if place == ctx.rank else 1 for place in range(size)] + [
        INF,
        -INF,
        -1 - ctx.rank,
    ]
    ends = {"min": [INF, -INF, -size], "max": [INF, -INF, -1], "sum": [INF, -INF, -size * (size + 1) / 2]}
    for op, end in ends.items():
        expected = [NAN] * size + end
        for repeats in (1, 20):
            dtypes = (*FLOATS, torch.float8_e5m2) if op != "sum" else FLOATS
            value = [torch.tensor(mine * repeats).to(dtype).to(ctx.device) for dtype in dtypes]
            for result in ctx.all_reduce(value, op=op):
                assert_equal(result, torch.tensor(expected * repeats).to(result.dtype), op)
        assert_equal(torch.tensor(ctx.all_reduce(list(map(float, mine)), op=op)), torch.tensor(expected), op)
    assert ctx.all_reduce(torch.tensor([NAN, 0.0], device=ctx.device), op="all").tolist() == [True, False]
    half = ctx.all_reduce(torch.tensor([complex(INF, 1)], device=ctx.device), op="mean", scale=2)
    assert half.tolist() == [complex(INF, 2)]


def test_nan_propagates(ranks):
    ranks(propagates_nan)


def accumulates_widely(ctx):
    for dtype, shares, total in [
        (torch.float16, [2048, 1, 1], 2050),
        (torch.float16, [60000, 60000, -60000], 60000),
        (torch.bfloat16, [256, 1, 1], 258),
        (torch.float8_e4m3fn, [16, 1, 1], 18),
        (torch.complex32, [2048j, 1j, 1j], 2050j),
        (torch.int64, [2**62, 1, 1], 2**62 + 2),
    ]:
        for count in (1, 200):
            share = torch.tensor([shares[ctx.rank]] * count).to(dtype).to(ctx.device)
            assert_equal(ctx.all_reduce(share), torch.tensor([total] * count).to(dtype))
    top = torch.tensor([[2**64 - 1, 2**63, 5][ctx.rank]], dtype=torch.uint64).to(ctx.device)
    assert [ctx.all_reduce(top, op=op).tolist() for op in ("min", "max")] == [[5], [2**64 - 1]]
    whole = torch.arange(200, device=ctx.device)
    assert ctx.all_reduce([whole, whole.float()], op="mean")[ctx.rank % 2].tolist() == whole.tolist()
    assert ctx.all_reduce(whole + (ctx.rank == 0), op="mean").tolist() == [(3 * n + 1) / 3 for n in range(200)]


@on(*TRIOS)
def test_narrow_dtypes_accumulate_in_wide_ones(ranks):
    ranks(accumulates_widely)


def widens_integers(ctx):
    size = ctx.world_size
    for dtype, share in [(torch.uint8, 200), (torch.int8, -100), (torch.int16, 30_000), (torch.int32, 1_500_000_000)]:
        for count in (1, 200):
            value = torch.full((count,), share, dtype=dtype, device=ctx.device)
            exact = value.long() * size
            assert_same(ctx.all_reduce(value), exact)
            assert_same(ctx.all_reduce(value, op="prod"), value.long() ** size)
            assert_same(ctx.all_reduce(value, out=torch.empty_like(exact)), exact)
            out = value.clone()
            assert ctx.all_reduce(out, out=out) is out
            assert_same(out, exact.to(dtype))
            out = None if ctx.rank else value.clone()
            assert_same(ctx.all_reduce(value if ctx.rank else out, out=out), exact if ctx.rank else exact.to(dtype))
    array = np.full(2, 200, np.uint8)
    assert ctx.all_reduce(array).tolist() == [200 * size] * 2
    assert ctx.all_reduce(array, out=array).tolist() == [200 * size % 256] * 2
    sparse = torch.tensor([0, 200], dtype=torch.uint8, device=ctx.device).to_sparse()
    assert ctx.all_reduce(sparse).to_dense().tolist() == [0, 200 * size]
    assert ctx.all_reduce(sparse, out=sparse).to_dense().tolist() == [0, 200 * size % 256]


@on("alone", "shm-2", *TRIOS)
def test_integers_add_up_in_int64_unless_out_has_their_own_dtype(ranks):
    ranks(widens_integers)


def adapts(ctx):
    r, size, Counter = ctx.rank, ctx.world_size, collections.Counter
    tally = Counter(["ac", "aab", "", ""][r])
    before = portrait(tally)
    assert_same(ctx.all_reduce(tally), Counter(a=3, c=1, b=1))
    assert_same(ctx.all_reduce(tally, op="max", async_op=True).wait(), Counter(a=2, c=1, b=1))
    assert_same(
        ctx.reduce_scatter([Counter({(peer, r): 1}) for peer in range(size)]), Counter((r, n) for n in range(size))
    )
    nested, weights = collections.defaultdict(Counter, {r % 2: Counter({r: np.int64(2)})}), torch.ones(200)
    total = ctx.all_reduce({"by": nested, "w": weights}, out={"w": weights})
    assert total["by"] == {half: dict.fromkeys(range(half, size, 2), 2) for half in range(2)}
    assert total["w"] is weights and weights.tolist() == [size] * 200
    assert portrait(tally) == before and list(nested) == [r % 2]

    mixed = [np.float32(2.5) if r else 1, np.int8(100) if r else np.float64(0.5), np.float32(1)]
    assert_same(ctx.all_reduce(mixed), [2.5 * size - 1.5, 100 * size - 99.5, np.float32(size)])

    with pytest.raises(dp.MismatchError, match=r"value\[1\]"):
        ctx.all_reduce([tally, torch.ones(1 + r)])
    with pytest.raises(dp.MismatchError, match="same keys"):
        ctx.all_reduce(dict(tally))
    with pytest.raises(dp.MismatchError, match="barrier"):
        ctx.barrier() if r else ctx.all_reduce(tally)
    assert ctx.all_reduce(1) == size


@on("shm-2", "shm-3", "three-levels")
def test_tallies_and_unlike_scalars_add_up(ranks):
    ranks(adapts)


def reduces_numbers(ctx):
    r = ctx.rank
    value = {"big": 10**30 + r, "flag": r > 0, "real": 0.5 * r, "mixed": [2, 0.5, True][r], "none": None}
    for op, expected in {
        "sum": [3 * 10**30 + 3, 2, 1.5, 3.5],
        "mean": [(3 * 10**30 + 3) / 3, 2 / 3, 0.5, 3.5 / 3],
        "min": [10**30, False, 0.0, 0.5],
        "max": [10**30 + 2, True, 1.0, 2],
        "prod": [10**30 * (10**30 + 1) * (10**30 + 2), False, 0.0, 1.0],
        "any": [True, True, True, True],
        "all": [True, False, False, True],
    }.items():
        assert_same(ctx.all_reduce(value, op=op), dict(zip(value, [*expected, None], strict=True)))
    assert_same(ctx.all_reduce([1j + r, 2, True], scale=r), [5 + 3j, 6.0, 3.0])
    assert_same(ctx.all_reduce(1j, op="prod"), 1j * 1j * 1j)
    assert_same(ctx.all_reduce([10**400, -(10**400)], op="mean"), [INF, -INF])
    assert_same(ctx.all_reduce(10**400 if r else 0.5), INF)
    assert_same(ctx.all_reduce([[], {}, ()]), [[], {}, ()])
    assert_same(ctx.all_reduce(collections.Counter(a=r)), collections.Counter(a=3))
    assert_same(ctx.all_reduce(torch.ones(1), scale=[None, np.float32(2), torch.tensor(4)][r]), torch.tensor([7.0]))
    ops = [dist.ReduceOp.SUM, dist.ReduceOp.AVG, dist.ReduceOp.MIN, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT]
    assert [ctx.all_reduce(r + 2, op=op) for op in ops] == [9, 3, 2, 4, 24]
    assert ctx.all_reduce(r, op=["max", dist.ReduceOp.MAX, dist.ReduceOp(dist.ReduceOp.MAX)][r]) == 2


@on("shm-3")
def test_python_numbers_are_exact(ranks):
    ranks(reduces_numbers)


def reduces_arrays(ctx):
    grid = np.arange(120).reshape(4, 30)
    frozen = grid.astype(np.float16)
    frozen.flags.writeable = False
    value = [grid.T, grid[::-1, ::2], grid.astype(">f4"), frozen, grid.astype(np.uint16), grid * 1j, grid[:0]]
    value += [np.broadcast_to(grid[0], (2, 30)), np.array(2.5), np.float32(1.5), np.int8(3), np.longlong(4)]
    before, size = portrait(value), ctx.world_size
    for result, array in zip(ctx.all_reduce(value), value, strict=True):
        dtype = np.int64 if array.dtype.kind in "iu" else array.dtype
        assert (result.dtype, result.shape, np.isscalar(result)) == (dtype, array.shape, np.isscalar(array))
        assert np.array_equal(result, array * size) and not np.shares_memory(result, array)
    assert portrait(value) == before
    assert_same(ctx.all_reduce([grid > 5, np.True_]), [(grid > 5) * size, np.int64(size)])
    assert_same(ctx.all_reduce(grid, op="mean"), grid.astype(np.float64))
    assert ctx.all_reduce(grid, out=grid) is grid and grid[0, 1] == size


@on("alone", "shm-3", "three-levels")
def test_numpy_leaves_stay_numpy(ranks):
    ranks(reduces_arrays)


def sums_in_one_order(ctx):
    """Sums of these round differently in each order. Every way of reducing them must give the same bits."""
    size, generator = ctx.world_size, torch.Generator().manual_seed(ctx.rank)
    share = torch.randn(40, generator=generator) * 10.0 ** torch.randint(-3, 4, (40,), generator=generator)
    for op in ("sum", "mean", "prod"):
        total = ctx.all_reduce(share, op=op)
        assert_same(ctx.all_reduce(share.repeat(9), op=op), total.repeat(9))
        assert_same(ctx.all_reduce(share.repeat(3)[7:], op=op), total.repeat(3)[7:])
        assert_same(torch.cat(ctx.all_reduce(share.repeat(3).split(11), op=op)), total.repeat(3))
        assert_same(ctx.reduce_scatter([share.repeat(2)] * size, op=op), total.repeat(2))
        if (at_root := ctx.reduce(share.repeat(4), op=op, dst=size - 2)) is not None:
            assert_same(at_root, total.repeat(4))
    assert ctx.all_reduce(share.double().tolist()) == ctx.all_reduce(share.double().repeat(2))[:40].tolist()
    shares = ctx.all_gather(share)
    assert not torch.equal(sum(shares), sum(reversed(shares)))
    return bits_of(total)


@on("shm-3", "two-hosts", "three-levels")
def test_the_order_of_a_cpu_sum_does_not_depend_on_size_or_position(ranks):
    assert len(set(ranks(sums_in_one_order))) == 1


def reduces_inexactly(ctx):
    shares = [torch.randn(150, dtype=torch.complex64, generator=torch.Generator().manual_seed(r)) for r in range(3)]
    mine, bits = shares[ctx.rank].to(ctx.device), []
    for op, expected in (("sum", sum(shares)), ("prod", math.prod(shares))):
        for count in (5, 150):
            result = ctx.all_reduce(mine[:count], op=op)
            torch.testing.assert_close(result.cpu(), expected[:count])
            bits.append(bits_of(result))
    return tuple(bits)


@on(*TRIOS)
def test_rounded_results_have_the_same_bits_on_every_rank(ranks):
    assert len(set(ranks(reduces_inexactly))) == 1


def refuses(ctx):
    """Only the last rank is at fault, but all raise, and the next call works."""
    ones = torch.ones(2, device=ctx.device)
    for error, words, value, options in [
        (dp.EncodeError, r"value\['x'\].*no order", ones * 1j, {"op": "max"}),
        (dp.EncodeError, "no order", 1j, {"op": "min"}),
        (dp.EncodeError, r"value\['x'\].*all_gather", "text", {}),
        (dp.EncodeError, "no arithmetic", ones.view(torch.bits8), {}),
        (dp.EncodeError, "no arithmetic", np.array(["a"]), {}),
        (dp.EncodeError, r"value\['x'\].*meta", torch.ones(2, device="meta"), {}),
        (dp.MismatchError, "op='median'", ones, {"op": "median"}),
        (dp.MismatchError, "BAND", ones, {"op": dist.ReduceOp.BAND}),
        (dp.MismatchError, "real number", ones, {"scale": 1j}),
        (dp.MismatchError, "scale= goes with", ones, {"op": "max", "scale": 2}),
        (dp.MismatchError, r"(?s)value\['x'\].*float32\[1\]", ones[:1], {}),
        (dp.MismatchError, r"(?s)value\['x'\].*float64\[2\]", ones.double(), {}),
        (dp.MismatchError, r"(?s)value\['x'\].*a number", 2.0, {}),
    ]:
        is_at_fault = ctx.rank == ctx.world_size - 1
        with pytest.raises(error, match=words):
            if is_at_fault:
                ctx.all_reduce({"x": value}, **options)
            else:
                ctx.all_reduce({"x": ones}, op=options["op"] if options.get("op") in ("min", "max") else "sum")
        assert ctx.all_reduce(ones).tolist() == [ctx.world_size] * 2


@on("shm-2", "three-levels", "nccl-2")
def test_what_cannot_be_reduced_is_refused_on_every_rank(ranks):
    ranks(refuses)


def sixty_doublings(ctx):
    value = [torch.ones(1), 1]
    for _ in range(60):
        value = (value, value)
    for result, count in ((ctx.all_reduce(value), ctx.world_size), (ctx.all_gather(value)[-1], 1)):
        for _ in range(60):
            result = result[1]
        assert result == [count, count]


@on("shm-pair")
def test_a_value_with_more_places_than_any_walk_could_visit_is_reduced(ranks):
    ranks(sixty_doublings)
