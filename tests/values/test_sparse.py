"""Sparse tensors of every layout and dtype, with another pattern on each rank."""

import pytest
import torch

import dualplane as dp
from tests.support.setups import on
from tests.support.tensors import DTYPES, assert_fresh, assert_same, portrait, raw, sample
from tests.values.reference import assert_equal, ops_for, reduced

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
PLANES = ("alone", "shm-3", "nccl-2")
WITH_ZERO = [dtype for dtype in DTYPES if "e8m0" not in str(dtype)]
FORMS = {
    "coo": ((4, 6), {"layout": torch.sparse_coo}),
    "hybrid": ((4, 6), {"layout": torch.sparse_coo, "dense_dim": 1}),
    "csr": ((4, 6), {"layout": torch.sparse_csr}),
    "csc": ((4, 6), {"layout": torch.sparse_csc}),
    "bsr": ((4, 6), {"layout": torch.sparse_bsr, "blocksize": (2, 3)}),
    "bsc": ((4, 6), {"layout": torch.sparse_bsc, "blocksize": (2, 2)}),
    "hybrid csr": ((4, 3, 2), {"layout": torch.sparse_csr, "dense_dim": 1}),
    "hybrid bsr": ((4, 2, 3), {"layout": torch.sparse_bsr, "blocksize": (2, 1), "dense_dim": 1}),
    "0-dim": ((), {"layout": torch.sparse_coo}),
    "empty": ((0, 3), {"layout": torch.sparse_csr}),
}


def pair(form, dtype, seed, device):
    """A sparse tensor, and its dense twin on the CPU. Both are built from positions, which works for every dtype."""
    shape, options = FORMS[form]
    values = sample(dtype, shape, seed, small=True)
    numbers = torch.arange(1, values.numel() + 1).view(shape) * (sample(torch.int64, shape, seed + 50, small=True) > 1)
    table = torch.cat([raw(values).new_zeros(1), raw(values).reshape(-1)])
    proxy = numbers.to_sparse(**options)
    stored = table[proxy.values()].to(device).view(dtype)
    if proxy.is_sparse:
        sparse = torch.sparse_coo_tensor(proxy.indices().to(device), stored, shape, check_invariants=False)
    else:
        indices = [index.to(device) for index in compressed_indices(proxy)]
        sparse = torch.sparse_compressed_tensor(
            *indices, stored, shape, layout=proxy.layout, device=device, check_invariants=False
        )
    return sparse, table[numbers].view(dtype)


def compressed_indices(tensor):
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices()
    return tensor.ccol_indices(), tensor.row_indices()


def dense(tensor):
    """On the CPU. Raises unless the tensor is a valid one."""
    if tensor.layout == torch.strided:
        return tensor.cpu()
    values = tensor._values() if tensor.is_sparse else tensor.values()
    table = torch.cat([raw(values).cpu().new_zeros(1), raw(values).cpu().reshape(-1)])
    numbers = torch.arange(1, len(table)).view(values.shape)
    if tensor.is_sparse:
        options = {"check_invariants": True, "is_coalesced": tensor.is_coalesced()}
        proxy = torch.sparse_coo_tensor(tensor._indices().cpu(), numbers, tensor.shape, **options)
    else:
        indices = [index.cpu() for index in compressed_indices(tensor)]
        proxy = torch.sparse_compressed_tensor(
            *indices, numbers, tensor.shape, layout=tensor.layout, check_invariants=True
        )
    return table[proxy.to_dense()].view(tensor.dtype)


def moves(ctx):
    cases = [(form, torch.float32) for form in FORMS] + list(zip(list(FORMS) * 3, WITH_ZERO, strict=False))
    values = [[pair(*case, rank, ctx.device)[0] for case in cases] for rank in range(ctx.world_size)]
    assert_same(results := ctx.all_gather(values[ctx.rank]), values)
    assert_fresh(results, values)
    assert_same(ctx.all_to_all([values[ctx.rank][:3]] * ctx.world_size), [value[:3] for value in values])


@on(*PLANES, "three-levels", "cuda-staged")
def test_sparse_tensors_arrive_as_they_are(ranks):
    ranks(moves)


def check(ctx, cases, op):
    """`cases` are a dtype and each rank's form, where None stands for dense."""
    value, expected = [], []
    for dtype, forms in cases:
        pairs = [pair(forms[rank % len(forms)] or "coo", dtype, rank, "cpu")[1] for rank in range(ctx.world_size)]
        form = forms[ctx.rank % len(forms)]
        value.append(pair(form, dtype, ctx.rank, ctx.device)[0] if form else pairs[ctx.rank].to(ctx.device))
        expected.append(reduced(pairs, op))
    before = portrait(value)
    results = ctx.all_reduce(value, op=op)
    for case, given, result, wanted in zip(cases, value, results, expected, strict=True):
        assert (result.layout, result.device) == (given.layout, ctx.device), case
        assert_equal(dense(result), wanted, f"{op} of {case}")
    assert portrait(value) == before
    return value, expected


def reduces(ctx):
    forms = list(FORMS)
    for turn, op in enumerate(ops_for(torch.float32)):
        dtypes = [dtype for dtype in WITH_ZERO[turn % 2 :: 2] if op in ops_for(dtype)]
        check(ctx, [(dtype, [forms[(turn + index) % len(forms)]]) for index, dtype in enumerate(dtypes)], op)
    mixtures = [["coo", None], [None, "bsr"], ["hybrid", "coo"], ["csr", "bsc", "coo"]]
    value, expected = check(ctx, [(torch.float32, forms) for forms in mixtures], "sum")
    scattered = ctx.reduce_scatter([value[dst] for dst in range(ctx.world_size)])
    assert_equal(dense(scattered), expected[ctx.rank])
    if (at_root := ctx.reduce(value[0], dst=ctx.world_size - 1, async_op=True).wait()) is not None:
        assert_equal(dense(at_root), expected[0])


@on(*PLANES, "three-levels", "cuda-staged")
def test_sparse_reductions_equal_dense_ones_and_keep_the_layout(ranks):
    ranks(reduces)


def reduces_odd_ones(ctx):
    rank, size, device = ctx.rank, ctx.world_size, ctx.device
    repeated = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 5.0, 2.0 + rank], (10**12,), device=device)
    largest = ctx.all_reduce(repeated, op="max")
    assert (largest.indices().tolist(), largest.values().tolist()) == ([[0, 2]], [5, 2 + size])
    nothing = torch.zeros(3, 2, device=device).to_sparse()
    assert ctx.all_reduce(nothing, op="mean")._nnz() == 0

    batch = torch.stack([torch.eye(3).roll(rank, 0), torch.eye(3).roll(-rank, 0)])
    total = ctx.all_reduce(batch.to_sparse_csr().to(device))
    assert total.layout == torch.sparse_csr
    assert_equal(dense(total), sum(ctx.all_gather(batch)))
    uneven = torch.stack([torch.eye(3), torch.eye(3).roll(rank, 0)])
    for options in ({"layout": torch.sparse_csc}, {"layout": torch.sparse_bsr, "blocksize": (1, 3)}):
        total = ctx.all_reduce(uneven.to_sparse(**options).to(device))
        assert total.layout == options["layout"]
        assert_equal(dense(total), sum(ctx.all_gather(uneven)))
    narrow = torch.sparse_csr_tensor(
        *(torch.tensor(index).int() for index in ([0, 1], [rank])), [complex("inf")], (1, 4)
    )
    total = ctx.all_reduce(narrow.to(device))
    assert (total.col_indices().dtype, total.values().tolist()) == (torch.int32, [complex("inf")] * size)


@on(*PLANES)
def test_repeated_indices_huge_shapes_and_batches(ranks):
    ranks(reduces_odd_ones)


def writes_into_out(ctx):
    for form in ("coo", "csr", "bsc"):
        expected = reduced([pair(form, torch.float32, rank, "cpu")[1] for rank in range(ctx.world_size)], "sum")
        sparse = pair(form, torch.float32, ctx.rank, ctx.device)[0]
        for out in (torch.ones(4, 6, device=ctx.device), pair(form, torch.float32, 9, ctx.device)[0], sparse):
            assert ctx.all_reduce(sparse, out=out) is out
            assert_equal(dense(out), expected, form)
    for value, out in ((expected.to(ctx.device), sparse), (pair("coo", torch.float32, 0, ctx.device)[0], sparse)):
        with pytest.raises(dp.MismatchError, match=r"out (is sparse_|has other blocks)"):
            ctx.all_reduce(value, out=out)


@on(*PLANES)
def test_a_sparse_sum_goes_into_a_sparse_or_a_dense_out(ranks):
    ranks(writes_into_out)
