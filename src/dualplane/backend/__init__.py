"""The torch.distributed backend "dualplane". Importing this package registers it.

group.py     the ProcessGroup: torch's methods, each of which makes a call
calls.py     the collectives that move tensors unchanged, on the Communicator
reducing.py  those that compute
operands.py  which tensors a call takes, and how it cuts them
mailbox.py   send and recv, with tags and from any source
work.py      Work, and the queue that keeps a group's calls in order
gpu/         GPU tensors, on NCCL
drop_in.py   standing in for gloo and NCCL
"""

import functools

import torch.distributed as dist

from dualplane import _torch
from dualplane.backend.group import NAME, BackendGroup, create_group

__all__: list[str] = []


@functools.cache
def register() -> None:
    """The `torch.distributed.backends` entry point."""
    dist.Backend.register_backend(NAME, create_group, extended_api=True, devices=["cpu", "cuda"])
    _torch.make_room_for(BackendGroup)


register()
