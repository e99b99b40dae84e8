"""Seeded random programs give on the backend what they give on gloo, and the right values where gloo does not."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import dualplane as dp
from tests.support.backend import group_on
from tests.support.failures import caught
from tests.support.setups import on
from tests.support.tensors import DTYPES, LAYOUTS, bits_of, laid_out, numbers_in, sample

everywhere = on("alone", "shm-2", "shm-3", "gloo-2", "two-hosts", "three-levels")
GLOO_DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int8, torch.uint8, torch.int32]
GLOO_DTYPES += [torch.int64, torch.complex64]
SHAPES = [(), (0,), (1,), (5,), (3, 4), (2, 3, 2, 2), (41, 7), (9000,)]
WRITABLE = [layout for layout in LAYOUTS if layout != "expanded"]
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Step:
    """One call of a random program. What all ranks share comes from the seed, and each lays out its own tensors."""

    def __init__(self, seed, group, is_plain):
        self.draw = random.Random(seed)
        self.group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        self.dtype = self.draw.choice(GLOO_DTYPES)
        self.shape = self.draw.choice(SHAPES)
        self.root = self.draw.choice(dist.get_process_group_ranks(group))
        self.is_root = self.root == dist.get_rank()
        ops = [ReduceOp.SUM] if self.dtype.is_complex else [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
        is_whole = not (self.dtype.is_floating_point or self.dtype.is_complex)
        self.op = self.draw.choice(ops + [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR] * is_whole)
        self._own = random.Random(f"{seed} {self.rank}")
        self._layouts = random.Random(f"{seed} {self.rank} layouts")
        self._is_plain = is_plain
        self.how = {"group": group, "async_op": not is_plain and self._layouts.random() < 0.5}

    def tensor(self, *shape):
        values = sample(self.dtype, shape or self.shape, self._own.randrange(7))
        return laid_out(values, "contiguous" if self._is_plain else self._layouts.choice(WRITABLE), "cpu")

    def tensors(self):
        return [self.tensor() for _ in range(self.size)]

    def rows(self, count):
        return self.tensor(count, *self.shape)

    # Each call returns its Work, and the tensors that must then be as on gloo.

    def broadcast(self):
        tensor = self.tensor()
        return dist.broadcast(tensor, self.root, **self.how), [tensor]

    def all_reduce(self):
        tensor = self.tensor()
        return dist.all_reduce(tensor, self.op, **self.how), [tensor]

    def all_reduce_coalesced(self):
        tensors = [self.tensor(), self.tensor(3)]
        return dist.all_reduce_coalesced(tensors, self.op, **self.how), tensors

    def reduce(self):
        self._avoid_complex()
        tensor = self.tensor()
        return dist.reduce(tensor, self.root, self.op, **self.how), [tensor] * self.is_root

    def all_gather(self):
        outputs = self.tensors()
        own = self.tensor()
        return dist.all_gather(outputs, own, **self.how), [*outputs, own]

    def all_gather_into_tensor(self):
        output = self.rows(2 * self.size)
        return dist.all_gather_into_tensor(output, self.rows(2), **self.how), [output]

    def all_gather_coalesced(self):
        outputs = [[self.rows(1), self.tensor(3)] for _ in range(self.size)]
        work = dist.all_gather_coalesced(outputs, [self.rows(1), self.tensor(3)], **self.how)
        return work, [tensor for pair in outputs for tensor in pair]

    def gather(self):
        self._avoid_complex()
        outputs = self.tensors() if self.is_root else None
        return dist.gather(self.tensor(), outputs, self.root, **self.how), outputs or []

    def scatter(self):
        output = self.tensor()
        return dist.scatter(output, self.tensors() if self.is_root else None, self.root, **self.how), [output]

    def reduce_scatter(self):
        self._avoid_complex()
        output = self.tensor()
        return dist.reduce_scatter(output, self.tensors(), self.op, **self.how), [output]

    def reduce_scatter_tensor(self):
        self._avoid_complex()
        output = self.rows(2)
        whole = self.rows(2 * self.size)
        return dist.reduce_scatter_tensor(output, whole, self.op, **self.how), [output, whole]

    def all_to_all_single(self):
        rows = [[self.draw.randrange(3) for _ in range(self.size)] for _ in range(self.size)]
        sent = rows[self.rank]
        received = [each[self.rank] for each in rows]
        output = self.rows(sum(received))
        return dist.all_to_all_single(output, self.rows(sum(sent)), received, sent, **self.how), [output]

    def all_to_all_evenly(self):
        output = self.rows(self.size)
        return dist.all_to_all_single(output, self.rows(self.size), **self.how), [output]

    def barrier(self):
        return dist.barrier(**self.how), []

    def _avoid_complex(self):
        """gloo has these calls for real numbers only."""
        self.dtype = torch.float32 if self.dtype.is_complex else self.dtype


CALLS = [name for name in vars(Step) if name[0] != "_" and name not in ("tensor", "tensors", "rows")]


def run_program(seed, extra_calls, make_step):
    """Each call's name and tensors. Async calls pile up, and are waited for in no order."""
    names = [*CALLS, *random.Random(seed).choices(CALLS, k=extra_calls)]
    made = [getattr(make_step(f"{seed} {index}"), name)() for index, name in enumerate(names)]
    for work, _ in random.Random(dist.get_rank()).sample(made, len(made)):
        if work is not None:
            work.wait()
    return [(name, tensors) for name, (_, tensors) in zip(names, made, strict=True)]


def _run_program(seed, group, is_plain):
    made = run_program(seed, 40, lambda step_seed: Step(step_seed, group, is_plain))
    return [(name, [tensor.clone() for tensor in tensors]) for name, tensors in made]


def _compare_programs(ctx, seed, ranks):
    ours = group_on(ctx, ranks)
    gloo = ctx.control_group if ranks is None else dist.new_group(ranks, backend="gloo")
    if ranks is not None and ctx.rank not in ranks:
        return 0
    pairs = zip(_run_program(seed, ours, False), _run_program(seed, gloo, True), strict=True)
    for index, ((name, got), (_, wanted)) in enumerate(pairs):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, msg=f"call {index}, {name}: {got} for {wanted}")
    return index


@everywhere
@pytest.mark.parametrize("seed", range(3))
def test_a_random_program_gives_gloos_results(ranks, seed):
    assert min(ranks(_compare_programs, seed, None)) > 40


@on("shm-3", "two-hosts")
def test_so_it_does_on_a_subgroup(ranks):
    assert ranks(_compare_programs, 7, (0, 2))[:3].count(0) == 1


def _move_every_dtype(ctx):
    group = group_on(ctx)
    for index, dtype in enumerate(DTYPES):
        layout = LAYOUTS[(index + ctx.rank) % len(LAYOUTS)]
        values = [sample(dtype, (6, 9), rank, LAYOUTS[(index + rank) % len(LAYOUTS)]) for rank in range(ctx.world_size)]
        own = laid_out(values[ctx.rank], layout, "cpu")
        outputs = [laid_out(sample(dtype, (6, 9), 99), WRITABLE[index % len(WRITABLE)], "cpu") for _ in values]
        dist.all_gather(outputs, own, group)
        assert list(map(bits_of, outputs)) == list(map(bits_of, values)), dtype
        dist.all_to_all(outputs[::-1], [own] * ctx.world_size, group)
        assert list(map(bits_of, outputs[::-1])) == list(map(bits_of, values)), dtype
        dist.broadcast(own if ctx.rank == 0 else outputs[0], 0, group)
        assert ctx.rank == 0 or bits_of(outputs[0]) == bits_of(values[0]), dtype


@everywhere
def test_every_dtype_and_layout_moves_bit_for_bit(ranks):
    ranks(_move_every_dtype)


def _reduce_like_a_context(ctx):
    group = group_on(ctx)
    for index, dtype in enumerate(dtype for dtype in DTYPES if dtype != torch.bool):
        ops = {"sum": ReduceOp.SUM, "prod": ReduceOp.PRODUCT}
        ops |= {"mean": ReduceOp.AVG} if dtype.is_floating_point or dtype.is_complex else {}
        ops |= {} if dtype.is_complex else {"min": ReduceOp.MIN, "max": ReduceOp.MAX}
        for name, op in ops.items():
            share = sample(dtype, (5, 30), ctx.rank)
            tensor = laid_out(share, WRITABLE[(index + ctx.rank) % len(WRITABLE)], "cpu")
            dist.all_reduce(tensor, op, group)
            assert numbers_in(tensor) == numbers_in(ctx.all_reduce(share, op=name, out=share.clone())), (dtype, name)


@on("shm-3", "gloo-2", "two-hosts")
def test_every_dtype_and_op_reduces_as_on_a_context(ranks):
    ranks(_reduce_like_a_context)


def _reduced(group, values, op, dtype=None):
    tensor = torch.tensor(values, dtype=dtype)
    dist.all_reduce(tensor, op, group)
    return tensor


def _use_torchs_arithmetic(ctx):
    group = group_on(ctx)
    flags = [True, ctx.rank == 0, ctx.rank > 0, False]
    assert _reduced(group, flags, ReduceOp.SUM).view(torch.uint8).tolist() == [1, 1, 1, 0]
    assert _reduced(group, flags, ReduceOp.PRODUCT).tolist() == [True, False, False, False]
    assert _reduced(group, flags, ReduceOp.BXOR).tolist() == [True, True, False, False]
    assert _reduced(group, [200], ReduceOp.SUM, torch.uint8).tolist() == [600 % 256]
    assert _reduced(group, [ctx.rank**2, -(ctx.rank**2)], ReduceOp.AVG).tolist() == [1, -1]
    assert _reduced(group, [float("nan") if ctx.rank == 1 else 1.0], ReduceOp.MAX).isnan().all()
    premultiplied = torch._C._distributed_c10d._make_nccl_premul_sum(0.5 * ctx.rank)
    assert _reduced(group, [2.0], premultiplied).tolist() == [3.0]
    for values, op in (([1.0], ReduceOp.BAND), ([1j], ReduceOp.MAX), ([True], ReduceOp.AVG), ([1], premultiplied)):
        assert isinstance(caught(_reduced, group, values, op), dp.MismatchError | dp.EncodeError)


@on("shm-3")
def test_where_torch_defines_a_result_that_holds(ranks):
    ranks(_use_torchs_arithmetic)


def _alias_inputs_and_outputs(ctx, length):
    group = group_on(ctx)
    size = ctx.world_size
    whole = torch.zeros(size, length)
    whole[ctx.rank] = ctx.rank + 1
    dist.all_gather_into_tensor(whole, whole[ctx.rank], group)
    assert whole[:, -1].tolist() == list(range(1, size + 1))
    for row in (ctx.rank, 0):
        shares = whole.clone()
        dist.reduce_scatter_tensor(shares[row], shares, group=group)
        assert shares[row].unique().tolist() == [size * (ctx.rank + 1)]
    whole += 10 * ctx.rank
    dist.all_to_all_single(whole, whole, group=group)
    assert whole.unique(dim=1).flatten().tolist() == [10 * peer + ctx.rank + 1 for peer in range(size)]


@on("shm-3", "gloo-2")
@pytest.mark.parametrize("length", [3, 2000])
def test_an_output_may_lie_on_its_input(ranks, length):
    ranks(_alias_inputs_and_outputs, length)


def _differ_in_shape(ctx):
    group = group_on(ctx)
    tensor = torch.arange(6.0).view([(6,), (2, 3), (3, 2)][ctx.rank])
    dist.all_reduce(tensor, group=group)
    ragged = [torch.empty(rank + 1) for rank in range(3)]
    dist.all_gather(ragged, torch.full((ctx.rank + 1,), float(ctx.rank)), group)
    own = torch.empty(ctx.rank + 1)
    dist.reduce_scatter(own, ragged, group=group)
    return tensor.flatten().tolist(), torch.cat(ragged).tolist(), own.tolist()


@on("shm-3")
def test_shapes_may_differ_and_so_may_the_sizes_in_a_list(ranks):
    total = [0, 3, 6, 9, 12, 15]
    assert ranks(_differ_in_shape) == [(total, [0, 1, 1, 2, 2, 2], [3 * rank] * (rank + 1)) for rank in range(3)]


def _reduce_what_autograd_holds(ctx):
    group = group_on(ctx)
    weight = torch.nn.Parameter(torch.full((2, 2), float(ctx.rank)))
    loss = (weight * weight).sum()
    dist.all_reduce(weight, group=group)
    dist.broadcast(weight.T, 0, group)
    loss.backward()
    with torch.inference_mode():
        inferred = torch.ones(2, 2)
    dist.all_reduce(inferred.T, group=group)
    return weight.grad.unique().item(), inferred.unique().item()


@on("shm-2")
def test_autograd_sees_no_write_as_with_gloo(ranks):
    assert ranks(_reduce_what_autograd_holds) == [(2, 2)] * 2


def _reduce_sparse(ctx):
    dense = torch.zeros(5, 2)
    dense[: ctx.rank] = ctx.rank
    with torch.inference_mode(ctx.rank == 1):
        tensor = dense.to_sparse(1)
    dist.all_reduce(tensor, group=group_on(ctx))
    return tensor.to_dense()[:, 0].tolist()


@on("shm-3")
def test_sparse_tensors_are_summed(ranks):
    assert ranks(_reduce_sparse) == [[3, 2, 0, 0, 0]] * 3


def _send_objects(ctx):
    group = group_on(ctx)
    size = ctx.world_size
    gathered = [None] * size
    dist.all_gather_object(gathered, "x" * ctx.rank, group)
    assert gathered == ["x" * rank for rank in range(size)]
    state = [{"step": ctx.rank}, bytes(5000)]
    dist.broadcast_object_list(state, size - 1, group)
    assert state == [{"step": size - 1}, bytes(5000)]
    dist.gather_object(ctx.rank, gathered if ctx.rank == 0 else None, 0, group)
    assert ctx.rank or gathered == list(range(size))
    dist.scatter_object_list(state, [[rank] * rank for rank in range(size)], 0, group)
    assert state[0] == [ctx.rank] * ctx.rank
    if ctx.rank == 0:
        dist.send_object_list(["a", 2], 1, group)
    elif ctx.rank == 1:
        assert (dist.recv_object_list(state, 0, group), state) == (0, ["a", 2])
    dist.monitored_barrier(group)


@on("shm-3", "gloo-2")
def test_object_collectives(ranks):
    ranks(_send_objects)


def _coalesce(ctx, device, is_async):
    group = group_on(ctx)
    tensors = [torch.ones(2), torch.ones(3, dtype=torch.int32)]
    wholes = [torch.empty(4), torch.empty(6, dtype=torch.int32)]
    calls = (
        lambda whole, part: dist.all_reduce(part, group=group),
        lambda whole, part: dist.all_gather_into_tensor(whole, part, group),
        lambda whole, part: dist.reduce_scatter_tensor(part, whole, group=group),
    )
    for call in calls:
        with dist._coalescing_manager(group, device, is_async) as manager:
            for whole, part in zip(wholes, tensors, strict=True):
                call(whole, part)
        manager.wait()
    return [tensor.tolist() for tensor in tensors]


@on("shm-2")
@pytest.mark.parametrize("device", [None, torch.device("cpu")])
@pytest.mark.parametrize("is_async", [False, True])
def test_coalesced_calls(ranks, device, is_async):
    assert ranks(_coalesce, device, is_async) == [[[4, 4], [4, 4, 4]]] * 2


def _coalesce_tied_tensors(ctx):
    tensor = torch.ones(300_000)
    tied = [tensor, tensor, tensor[5:]]
    with dist._coalescing_manager(group_on(ctx)):
        for each in tied:
            dist.all_reduce(each, group=group_on(ctx))
    return tensor.unique().tolist()


@on("shm-2", "gloo-2")
def test_memory_that_a_coalesced_call_names_twice_is_summed_once(ranks):
    assert ranks(_coalesce_tied_tensors) == [[2]] * 2


def _call_the_groups_methods(ctx):
    group = group_on(ctx)
    tensor = torch.tensor([ctx.rank + 1.0])
    outputs = [torch.empty(1), torch.empty(1)]
    group.allgather(outputs, tensor).wait()
    group.allreduce(tensor).wait()
    group.allreduce([tensor], ReduceOp.PRODUCT).wait()
    group.reduce(tensor, 1, ReduceOp.SUM).wait()
    group.broadcast(tensor, root=1).wait()
    group.barrier().wait(30.0)
    for method in (group.allreduce, group.broadcast, group.reduce):
        with pytest.raises(ValueError, match="takes one tensor"):
            method(outputs)
    return torch.cat([*outputs, tensor]).tolist(), group.name(), dist.get_backend(group)


@on("shm-2")
def test_a_groups_own_methods_take_torchs_short_forms(ranks):
    assert ranks(_call_the_groups_methods) == [([1, 2, 18], "dualplane", "dualplane")] * 2


def _use_complex_tensors_on_gloo(ctx):
    group_on(ctx)
    tensor = torch.tensor([1 + 2j])
    dist.all_reduce(tensor, group=ctx.control_group)
    with pytest.raises(RuntimeError, match="conjugated"):
        dist.all_reduce(tensor.conj(), group=ctx.control_group)
    with pytest.raises(ValueError, match="complex"):
        dist.all_reduce(tensor, ReduceOp.PRODUCT)
    return tensor.item()


@on("shm-2")
def test_other_backends_are_left_as_they_were(ranks):
    assert ranks(_use_complex_tensors_on_gloo) == [2 + 4j] * 2
