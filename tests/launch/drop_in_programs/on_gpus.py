"""A job on NCCL that resumes from its own checkpoint, in the folder that it is given. Rank 1 is killed once."""

# ruff: noqa: E402

import sys

IS_WARM = "torch.distributed.checkpoint.state_dict" in sys.modules

import os
import pickle
import signal
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp._shard_utils import _create_chunk_sharded_tensor
from torch.nn.parallel import DistributedDataParallel


def restore(path, rank, device):
    """Rank 0 reads the state, and sends its size on the CPU and its bytes on the GPU."""
    blob = path.read_bytes() if rank == 0 and path.exists() else pickle.dumps((0, [[0.0, 0.0]]))
    dist.broadcast(size := torch.tensor(len(blob)), src=0)
    data = torch.tensor(list(blob) if rank == 0 else [0] * int(size), dtype=torch.uint8, device=device)
    dist.broadcast(data, src=0)
    return pickle.loads(bytes(data.tolist()))


def train(folder, rank, device):
    start, weight = restore(folder / "state", rank, device)
    print(f"from step {start}, {'warm' if IS_WARM else 'cold'}\n", end="", flush=True)
    module = torch.nn.Linear(2, 1, bias=False)
    module.load_state_dict({"weight": torch.tensor(weight)})
    module.register_buffer("rotation", torch.full((3,), complex(1, rank + 1)), persistent=False)
    module.register_buffer("mask", torch.tensor([True, rank == 0, rank == 1]))
    wrapped = DistributedDataParallel(module.to(device), device_ids=[device.index])
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=1)
    for step in range(start, 4):
        if (rank, start, step) == (1, 0, 2):
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        wrapped(torch.full((1, 2), rank + 1.0, device=device)).sum().backward()
        optimizer.step()
        if rank == 0:
            (folder / "state").write_bytes(pickle.dumps((step + 1, module.weight.tolist())))
        dist.barrier()
    assert (module.rotation.tolist(), module.mask.tolist()) == ([1 + 1j] * 3, [True, True, False])
    return module


def use_checkpoint_helpers(module, folder, rank):
    """They ask the group which device to use."""
    shards = _create_chunk_sharded_tensor(
        module.weight.detach()[0], rank, 2, torch.cuda.device_count(), dist.group.WORLD
    )
    assert shards.local_tensor().is_cuda  # as in the sharded state dict of FullyShardedDataParallel
    dcp.save({"weight": module.weight}, checkpoint_id=folder / "sharded")
    dcp.load(saved := {"weight": torch.empty(1, 2, device="meta")}, checkpoint_id=folder / "sharded")
    assert saved["weight"].is_cuda
    empty = torch.nn.Linear(2, 1, bias=False, device="meta")
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(empty, saved if rank == 0 else {}, options=options)
    assert empty.weight.is_cuda
    return empty.weight.tolist()


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    os.environ["NCCL_HOSTID"] = f"rank{rank}"  # so that NCCL takes ranks that share a GPU
    torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    dist.init_process_group("nccl")
    assert dist.get_backend() == "nccl"
    folder = Path(sys.argv[1])
    weight = use_checkpoint_helpers(train(folder, rank, device), folder, rank)
    dist.all_gather_object(weights := [None, None], weight)
    print(f"weight {weights[1 - rank]}\n", end="")
    dist.destroy_process_group()
