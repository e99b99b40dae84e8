"""Programs of torch's own parallelisms, on the default group. Each checks itself against one process on the CPU."""

import copy

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close


def _model(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 4))


def _batches():
    """One for each rank."""
    return torch.randn(dist.get_world_size(), 4, 4, generator=torch.Generator().manual_seed(1))


def _train(model, batch, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for _ in range(steps):
        optimizer.zero_grad(set_to_none=False)  # FSDP2 frees gradients by a rule that the simulation does not know
        model(batch).square().mean().backward()
        optimizer.step()


def _assert_same_state(model, reference):
    for (name, tensor), expected in zip(model.state_dict().items(), reference.state_dict().values(), strict=True):
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        assert_close(whole.cpu(), expected, msg=lambda text, name=name: f"{name}: {text}")


def ddp_with_sync_batch_norm(device):
    reference = _model(nn.BatchNorm1d(8))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference)).to(device)
    _train(nn.parallel.DistributedDataParallel(model), _batches()[dist.get_rank()].to(device))
    _train(reference, _batches().flatten(0, 1))
    _assert_same_state(model, reference)


def fsdp2(device):
    reference, model = _model(), _model().to(device)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    _train(model, _batches()[dist.get_rank()].to(device))
    _train(reference, _batches().flatten(0, 1))
    _assert_same_state(model, reference)


def tensor_parallelism(device):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    reference, model = _model(), _model().to(device)
    mesh = init_device_mesh(device.type, (1, dist.get_world_size()), mesh_dim_names=("data", "tensor"))
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    _train(model, _batches()[0].to(device))
    _train(reference, _batches()[0])
    _assert_same_state(model, reference)


def pipeline_parallelism(device):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    reference = nn.Sequential(*(nn.Linear(4, 4) for _ in range(size)))
    layer = copy.deepcopy(reference[rank]).to(device)
    x = _batches()[0]
    schedule = Schedule1F1B(PipelineStage(layer, rank, size, device), 4, loss_fn=nn.functional.mse_loss)
    schedule.step(*[x.to(device)] * (rank == 0), target=-x.to(device) if rank == size - 1 else None)
    nn.functional.mse_loss(reference(x), -x).backward()
    assert_close(layer.weight.grad.cpu(), reference[rank].weight.grad)


def functional_collectives(device):
    rank, size, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    shares = torch.arange(size * size * 2.0).view(size, size, 2)
    x = shares[rank].to(device)
    results = [
        (functional.all_reduce(x, "sum", group), shares.sum(0)),
        (functional.all_gather_tensor(x, 0, group), shares.flatten(0, 1)),
        (functional.reduce_scatter_tensor(x, "avg", 0, group), shares.mean(0)[rank : rank + 1]),
        (functional.all_to_all_single(x, None, None, group), shares[:, rank]),
        (functional.broadcast(x, size - 1, group), shares[-1]),
        (functional.all_reduce_coalesced([x, x * 2], "sum", group)[1], shares.sum(0) * 2),
    ]
    for got, expected in results:
        assert_close((got + 0).cpu(), expected)


PROGRAMS = [ddp_with_sync_batch_norm, fsdp2, tensor_parallelism, pipeline_parallelism, functional_collectives]
