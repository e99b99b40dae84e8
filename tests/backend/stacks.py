"""Stock programs on torch's distributed stacks, which know nothing of the backend. Each returns its rank's results."""

import contextlib
import copy

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.checkpoint as dcp
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
    quantization_hooks,
)
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel

WIDTH = 12  # which 2, 3 and 4 ranks divide


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, 24), nn.Tanh(), nn.Linear(24, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 5))


def batch(step=0, rank=None, rows=WIDTH):
    seed = 100 * step + (dist.get_rank() if rank is None else rank)
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(seed))


def train(model, steps=3, optimizer=None, inputs=batch):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        model(inputs(step)).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def line_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def grid_mesh():
    rows = 2 if dist.get_world_size() % 2 == 0 else 1
    return init_device_mesh("cpu", (rows, dist.get_world_size() // rows), mesh_dim_names=("outer", "inner"))


def sharded(model, mesh, **options):
    for layer in (model[0], model[2], model):
        fully_shard(layer, mesh=mesh, **options)
    return model


# DDP


class Branching(nn.Module):
    """A model with buffers, a layer that only rank 0 uses, and one that no rank does."""

    def __init__(self):
        super().__init__()
        self.trunk = mlp(dist.get_rank())
        self.norm = nn.BatchNorm1d(5, affine=False)
        self.first_only = nn.Linear(5, 5)
        self.unused = nn.Linear(5, 5)

    def forward(self, x):
        x = self.trunk(x)
        x = x + self.norm(x)
        return self.first_only(x) if dist.get_rank() == 0 else x


def ddp(model=None, **options):
    """With a bucket for nearly every parameter, and first weights that differ by rank."""
    return DistributedDataParallel(model or mlp(dist.get_rank()), bucket_cap_mb=1e-4, **options)


def ddp_options():
    return [train(ddp(**{option: True})) for option in ("static_graph", "gradient_as_bucket_view")]


def ddp_buffers_and_unused_parameters():
    return [train(ddp(Branching(), **{option: True})) for option in ("find_unused_parameters", "static_graph")]


def ddp_no_sync():
    model = ddp()
    for step in range(4):
        with contextlib.nullcontext() if step % 2 else model.no_sync():
            model(batch(step)).sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def ddp_uneven_inputs():
    states = []
    for divide in (True, False):
        model = ddp(Branching(), find_unused_parameters=True)
        with Join([model], divide_by_initial_world_size=divide):
            train(model, steps=2 + dist.get_rank())
        states.append(model.state_dict())
    return states


def ddp_sparse_embedding():
    layers = mlp()
    model = ddp(nn.Sequential(nn.Embedding(20, WIDTH, sparse=True), layers))
    return train(model, inputs=lambda step: torch.tensor([step, 7, 9 + dist.get_rank()]))


def _hooked(state, hook):
    model = ddp()
    model.register_comm_hook(state, hook)
    return train(model, steps=5)


def _hooked_in_cpp(kind):
    model = ddp()
    model._register_builtin_comm_hook(kind)
    return train(model)


def ddp_hooks():
    local = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=2)
    hooks = (None, default_hooks.allreduce_hook), (local, post_localSGD_hook.post_localSGD_hook)
    return _hooked_in_cpp(dist.BuiltinCommHookType.ALLREDUCE), [_hooked(*each) for each in hooks]


def ddp_rounding_hooks():
    hooks = default_hooks.fp16_compress_hook, default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook)
    return _hooked_in_cpp(dist.BuiltinCommHookType.FP16_COMPRESS), [_hooked(None, hook) for hook in hooks]


def _hooked_with_callbacks(state, hook):
    """For a hook whose callbacks make more calls. gloo runs those in any order, so it takes one bucket at a time."""

    def one_at_a_time(state, bucket):
        future = hook(state, bucket)
        future.wait()
        return future

    return _hooked(state, one_at_a_time if dist.get_backend() == "gloo" else hook)


def power_sgd_state():
    return powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=2, start_powerSGD_iter=2)


def ddp_power_sgd():
    return _hooked_with_callbacks(power_sgd_state(), powerSGD_hook.powerSGD_hook)


def ddp_quantization():
    return _hooked_with_callbacks(None, quantization_hooks.quantization_pertensor_hook)


def ddp_zero():
    model = ddp()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    with Join([model, optimizer]):
        train(model, 2 + dist.get_rank(), optimizer)
    optimizer.consolidate_state_dict()
    return model.state_dict(), optimizer.state_dict()["state"] if dist.get_rank() == 0 else {}


def ddp_compiled(compiler):
    return train(torch.compile(DistributedDataParallel(mlp()), backend=compiler))


# FSDP2, meshes and DTensor


def fsdp():
    return [train(sharded(mlp(), line_mesh(), reshard_after_forward=reshard)) for reshard in (True, False)]


def fsdp_mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    return train(sharded(mlp(), line_mesh(), mp_policy=policy), steps=1)


def hsdp_with_clipping():
    model = sharded(mlp(), grid_mesh())
    for step in range(2):
        model.set_requires_gradient_sync(step == 1)
        model(batch(step)).sum().backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    return norm, [parameter.grad for parameter in model.parameters()]


def meshes():
    grid = grid_mesh()
    backwards = DeviceMesh("cpu", list(range(dist.get_world_size()))[::-1])
    adopted = DeviceMesh.from_group(dist.new_group(), "cpu")
    every = grid["outer"], grid["inner"], grid._flatten("flat"), backwards, adopted
    return [(mesh.get_local_rank(), DTensor.from_local(batch(), mesh, [Shard(0)]).full_tensor()) for mesh in every]


def redistributions():
    """From each placement to each other, forwards and backwards, with shards that are uneven."""
    results = []
    layouts = [Shard(0), Shard(1), Replicate()]
    for mesh in (line_mesh(), grid_mesh()):
        placements = [[layout] * mesh.ndim for layout in layouts] + [layouts[: mesh.ndim]]
        sources = [distribute_tensor(batch(rows=7), mesh, each) for each in placements]
        sources += [DTensor.from_local(batch(rows=7), mesh, [Partial(op)] * mesh.ndim) for op in ("sum", "avg", "max")]
        for source in sources:
            for target in placements:
                leaf = source.detach().requires_grad_()
                moved = leaf.redistribute(mesh, target, async_op=True)
                moved.to_local().square().sum().backward()
                results.append((moved.to_local(), leaf.grad.to_local()))
    return results


def tensor_parallel():
    plan = {
        "0": parallel.ColwiseParallel(input_layouts=Shard(0)),
        "2": parallel.RowwiseParallel(),
        "3": parallel.ColwiseParallel(use_local_output=False),
    }
    model = parallel.parallelize_module(mlp()[:3].append(mlp(1)[0]), line_mesh(), plan)
    with CommDebugMode() as calls, parallel.loss_parallel():
        loss = nn.functional.cross_entropy(model(batch(rows=2)), torch.arange(2 * dist.get_world_size()) % 5)
        loss.backward()
    return loss, [parameter.grad for parameter in model.parameters()], calls.get_total_counts()


def tensor_parallel_compiled(compiler):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(mlp()[:3], line_mesh(), plan)
    return train(torch.compile(model, backend=compiler, fullgraph=True), inputs=lambda step: batch(step, rank=0))


def fsdp_over_tensor_parallel():
    grid = grid_mesh()
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = sharded(parallel.parallelize_module(mlp()[:3], grid["inner"], plan), grid["outer"])
    return train(model, inputs=lambda step: batch(step, grid["outer"].get_local_rank()))


def under_the_profiler_and_comm_debug_mode():
    model = sharded(mlp(), line_mesh())
    with torch.profiler.profile(record_shapes=True, with_stack=True):
        states = train(model, steps=1), train(ddp(), steps=1)
    with CommDebugMode():
        return states, train(model, steps=1)


def pipeline(name, stages_each=1):
    rank = dist.get_rank()
    size = dist.get_world_size()
    stages = []
    for index in range(rank, size * stages_each, size):
        stages.append(pipelining.PipelineStage(mlp(index)[:4], index, size * stages_each, torch.device("cpu")))
    schedule = getattr(pipelining, name)(stages if stages_each > 1 else stages[0], 2 * size, nn.functional.mse_loss)
    losses = []
    for step in range(2):
        inputs = [batch(step, rows=4 * size)] if rank == 0 else []
        schedule.step(*inputs, **{"target": batch(step, rows=4 * size), "losses": losses} if rank == size - 1 else {})
    return losses, [parameter.grad for stage in stages for parameter in stage.submod.parameters()]


# Functional collectives


def _functional_calls(x, group):
    size = group.size()
    rows = [WIDTH // size] * size
    return [
        funcol.broadcast(x, 1, group),
        [funcol.all_reduce(x, op, group) for op in ("sum", "avg", "max", "product")],
        funcol.all_gather_tensor(x, 0, group),
        [funcol.reduce_scatter_tensor(x, op, dim, group) for dim, op in enumerate(("sum", "avg"))],
        funcol.all_reduce_coalesced([x, x[0] * 2], "sum", group),
        funcol.all_gather_into_tensor_coalesced([x, x[0] * 2], group),
        funcol.reduce_scatter_tensor_coalesced([x, x[0] * 2], "sum", [0, 0], group),
        funcol.all_to_all_single(x, rows, rows, group),
    ]


def functional(compiler=None):
    calls = torch.compile(_functional_calls, backend=compiler, fullgraph=True) if compiler else _functional_calls
    size = dist.get_world_size()
    rotation = [(rank + 1) % size for rank in range(size)]
    return calls(batch(), dist.group.WORLD), funcol.permute_tensor(batch().flatten(), rotation, dist.group.WORLD)


def functional_in_place():
    """The operators that compiled code calls."""
    ops = torch.ops._c10d_functional
    size = dist.get_world_size()
    name = dist.group.WORLD.group_name
    results = [
        ops.all_reduce_(batch(), "sum", name),
        ops.broadcast_(batch(), 1, name),
        *ops.all_reduce_coalesced_([batch(), batch(1)], "sum", name),
        ops.all_gather_into_tensor_out(batch(), size, name, out=batch(rows=WIDTH * size)),
        ops.reduce_scatter_tensor_out(batch(), "sum", size, name, out=batch(rows=WIDTH // size)),
    ]
    return [ops.wait_tensor(result).clone() for result in results]


def functional_where_present():
    """The operators that only some releases have, or that DTensor uses only on GPUs."""
    ops = torch.ops._c10d_functional
    rank = dist.get_rank()
    size = dist.get_world_size()
    name = dist.group.WORLD.group_name
    results = [torch.ops._dtensor.shard_dim_alltoall(batch(), 0, 1, name)]
    if hasattr(ops, "gather"):
        rooted = [ops.wait_tensor(each) for each in (ops.reduce(batch(), 1, "max", name), ops.gather(batch(), 1, name))]
        results += [ops.scatter(batch(), 1, name), *(rooted if rank == 1 else [])]
    if hasattr(ops, "batch_p2p_ops"):
        peers = [(rank + 1) % size, (rank - 1) % size]
        sent = ops.isend(batch(), peers[0], 3, name)
        results += [ops.irecv(batch(1), peers[1], 3, name), sent]
        results += ops.batch_p2p_ops(["isend", "irecv"], peers, [0, 0], [batch(2), batch(3)], name)
    return [ops.wait_tensor(result) for result in results]


def functional_wait_for_a_plain_call():
    x = batch()
    before = torch._C._distributed_c10d._get_work_registry_size()
    with funcol.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(x, async_op=True)
        in_flight = torch._C._distributed_c10d._get_work_registry_size() - before
        return in_flight, funcol.wait_tensor(x).clone()


def _with_gradients(calls):
    results = []
    for call in calls:
        x = batch().requires_grad_()
        y = call(x)
        (y.square().sum() * (1 + dist.get_rank())).backward()
        results.append((y, x.grad))
    return results


def functional_autograd():
    world = dist.group.WORLD
    calls = [
        lambda x: funcol.all_reduce(x, "sum", world),
        lambda x: funcol.all_gather_tensor_autograd(x, 0, world),
        lambda x: funcol.reduce_scatter_tensor_autograd(x, "sum", 0, world),
        lambda x: funcol.all_to_all_single_autograd(x, None, None, world),
    ]
    return _with_gradients(calls)


def nn_functional():
    size = dist.get_world_size()
    calls = [
        lambda x: differentiable.broadcast(x, 1),
        lambda x: differentiable.all_reduce(x),
        lambda x: differentiable.reduce(x, 0) * (dist.get_rank() == 0),  # gloo leaves partial sums on the others
        lambda x: torch.cat(differentiable.gather(x, 1)),
        lambda x: differentiable.scatter(x.chunk(size), 1),
        lambda x: torch.cat(differentiable.all_gather(x)),
        lambda x: differentiable.reduce_scatter(batch(rows=WIDTH // size), x.chunk(size)),
        lambda x: torch.cat(differentiable.all_to_all([batch(rows=WIDTH // size) for _ in range(size)], x.chunk(size))),
        lambda x: differentiable.all_to_all_single(batch(), x),
    ]
    return _with_gradients(calls)


def traced_calls(compiler):
    """The compiler turns torch.distributed's own calls into functional ones."""

    def step(x, group):
        y = x * 2
        dist.all_reduce(y)
        gathered = y.new_empty(WIDTH * dist.get_world_size(), WIDTH)
        dist.all_gather_into_tensor(gathered, y + x, group=group)
        return gathered + 1

    return torch.compile(step, backend=compiler, fullgraph=True)(batch(), dist.new_group())


# Distributed checkpoints


def _sharded_with_optimizer(seed):
    model = sharded(mlp(seed), line_mesh())
    return model, torch.optim.AdamW(model.parameters())


def _whole(model, optimizer):
    weights, moments = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    return weights, moments["state"]


def save_checkpoint(path, is_async):
    model, optimizer = _sharded_with_optimizer(0)
    train(model, 2, optimizer)
    saved = copy.deepcopy(_whole(model, optimizer))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if is_async:
        # It makes its calls on a thread, so it needs a group of its own while training goes on.
        saving = dcp.async_save(state, checkpoint_id=path, process_group=dist.new_group())
        train(model, 2, optimizer)
        saving.result()
        dcp.async_save(state, checkpoint_id=f"{path}-later").result()
    else:
        dcp.save(state, checkpoint_id=path)
    return saved


def load_checkpoint(path):
    model, optimizer = _sharded_with_optimizer(1)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return _whole(model, optimizer)
