"""Which tensors are device tensors, and where new ones go."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from dualplane import accelerator
from dualplane.codec.specs import Spec

_CPU = torch.device("cpu")


class Placement:
    """The home of this rank's device tensors. A rank whose device is the CPU has none."""

    def __init__(self, device: torch.device) -> None:
        if accelerator.is_gpu(device) and device.index is None:
            device = accelerator.current_device()
        self.device = device

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` is a device tensor, which travels on the data plane."""
        return not tensor.is_cpu and tensor.device == self.device

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, memory_format: torch.memory_format = torch.contiguous_format
    ) -> torch.Tensor:
        """An uninitialised tensor on the device."""
        return torch.empty(shape, dtype=dtype, device=self.device, memory_format=memory_format)

    def room_for(self, spec: Spec) -> torch.Tensor:
        """An uninitialised tensor that fits `spec`, on its plane."""
        if spec.on_device:
            return self.empty(spec.shape, spec.dtype, spec.memory_format)
        return torch.empty(spec.shape, dtype=spec.dtype, device=_CPU, memory_format=spec.memory_format)
