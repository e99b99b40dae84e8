"""Giving a script this backend where it asks for gloo or NCCL."""

import functools
import os
import re

from dualplane import _torch, accelerator
from dualplane.backend.group import NAME

# One backend, or one for a device. torch calls no backend "undefined", and has several names for NCCL.
_REPLACED = re.compile(r"((cpu|cuda):)?(gloo|nccl.*|undefined|dualplane)")


@functools.cache
def install() -> None:
    """It holds for this process, and not for those that it forks."""
    pid = os.getpid()

    def choose(asked: str) -> str:
        is_replaced = os.getpid() == pid and all(_REPLACED.fullmatch(part.strip()) for part in asked.split(","))
        return NAME if is_replaced else asked

    _torch.substitute_backend(choose, accelerator.is_available)
