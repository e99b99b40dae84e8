"""Calls that gloo or NCCL refuse or get wrong. It asks for NCCL, and every tensor is on the CPU."""

import io

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close


def pickled_state(rank):
    """A size, and then that many bytes, as torchelastic's ImageNet example restores its state."""
    buffer = io.BytesIO()
    torch.save({"epoch": 3, "weight": torch.arange(5.0)}, buffer)
    size = torch.tensor(len(buffer.getvalue()) if rank == 1 else 0)
    dist.broadcast(size, src=1)
    blob = torch.tensor(list(buffer.getvalue()) if rank == 1 else [0] * int(size), dtype=torch.uint8)
    dist.broadcast(blob, src=1)
    assert_close(torch.load(io.BytesIO(blob.numpy().tobytes())), {"epoch": 3, "weight": torch.arange(5.0)})
    objects = [{"from": rank}]
    dist.broadcast_object_list(objects, src=1)
    assert objects == [{"from": 1}]


def buffers(rank):
    module = torch.nn.Linear(2, 1, bias=False)
    module.register_buffer("rotation", torch.full((3,), complex(1, rank + 1)), persistent=False)
    module.register_buffer("mask", torch.tensor([True, rank == 0, rank == 1]))
    wrapped = DistributedDataParallel(module)
    wrapped(torch.full((1, 2), rank + 1.0)).sum().backward()
    assert_close(module.rotation, torch.full((3,), 1 + 1j))
    assert module.mask.tolist() == [True, True, False]
    assert_close(module.weight.grad, torch.full((1, 2), 1.5))


def complex_tensors(rank):
    for view in (torch.clone, torch.conj):
        own, other = (view(torch.tensor([1 + 2j, 3 - 1j]) * (one + 1)) for one in (rank, 1 - rank))
        total = own + other
        received = view(view(own).clone())
        assert received.is_conj() == (view is torch.conj)
        dist.broadcast(received, src=1)
        assert_close(received, own if rank == 1 else other)
        dist.all_reduce(own)
        assert_close(own, total)


def strided_tensors(rank):
    matrices = [torch.arange(6.0).reshape(2, 3) + 10 * one for one in range(2)]
    gathered = [torch.empty_like(matrices[0].t()) for _ in range(2)]
    dist.all_gather(gathered, matrices[rank].t())
    assert_close(gathered, [matrix.t() for matrix in matrices])

    leaf = matrices[rank].clone().requires_grad_()
    weights = torch.arange(12.0).reshape(2, 6)
    (torch.cat(differentiable.all_gather(leaf), dim=1) * weights).sum().backward()
    assert_close(leaf.grad, 2 * weights[:, 3 * rank : 3 * rank + 3])

    expected = matrices[rank].clone()
    expected[:, 1] = matrices[0][:, 1] + matrices[1][:, 1]
    dist.all_reduce(matrices[rank][:, 1])
    assert_close(matrices[rank], expected)


if __name__ == "__main__":
    dist.init_process_group("nccl")
    for case in (pickled_state, buffers, complex_tensors, strided_tensors):
        case(dist.get_rank())
    for group in (None, dist.new_group(backend="gloo"), dist.new_group(backend="cpu:gloo,cuda:nccl")):
        print(f"{dist.get_backend(group)} by {type(group or dist.group.WORLD).__module__}\n", end="")
    dist.destroy_process_group()
