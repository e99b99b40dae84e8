"""What a rank has of its own under the Trainer, and a State would not keep for it."""

from typing import Any

import torch
from torch import nn

from dualplane import accelerator
from dualplane.integrations.run import Progress


class UnsharedState:
    """A rank's BatchNorm statistics, and the generators of DataParallel's other GPUs.

    A State keeps rank 0's buffers. But each rank evaluates with its own, which have seen other batches.
    """

    def __init__(self, model: nn.Module, args: Any) -> None:
        modules = model.modules() if args.process_index != 0 else ()
        self._norms = [one for one in modules if type(getattr(one, "running_var", None)) is torch.Tensor]
        self._gpus = [torch.device("cuda", index) for index in range(1, args.n_gpu)]

    def read(self) -> Progress:
        statistics = [one.flatten() for one in self._statistics()]
        return {
            "statistics": torch.cat(statistics).cpu().double().numpy().tobytes() if statistics else b"",
            "generators": [accelerator.get_rng_state(gpu).numpy().tobytes() for gpu in self._gpus],
        }

    def write(self, saved: Progress) -> None:
        """A rank that a resize has added keeps rank 0's statistics."""
        statistics = self._statistics()
        if statistics and saved["statistics"]:
            values = torch.frombuffer(bytearray(saved["statistics"]), dtype=torch.float64)
            for buffer, part in zip(statistics, values.split([one.numel() for one in statistics]), strict=True):
                buffer.copy_(part.view_as(buffer))
        for gpu, state in zip(self._gpus, saved["generators"], strict=False):
            accelerator.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8), gpu)

    def _statistics(self) -> list[torch.Tensor]:
        return [buffer for norm in self._norms for buffer in norm.buffers(recurse=False) if buffer.is_floating_point()]
