"""Device tensors on their way to a slot: packed on the training stream, then sent to pinned memory beside it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from dualplane import _torch
from dualplane.codec import Placement
from dualplane.elastic.layout import Block, Layout
from dualplane.elastic.snapshot import view

_KEY_WORDS = 1 << 21
_PINNED: dict[int, Tensor] = {}  # A mapping must outlive its registration with the driver.


def has_room(device: torch.device, nbytes: int) -> bool:
    """Whether a lasting copy of `nbytes` is unlikely to starve training, which may not have peaked yet."""
    if device.type != "cuda":
        return True
    free, total = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return nbytes <= min(total // 16, (free + cached) // 2)


class Stage:
    """Flat copies of some blocks, which stay as they are while training goes on."""

    def __init__(self, placement: Placement, layout: Layout, blocks: Sequence[Block]) -> None:
        self.flat = {block.start: placement.empty((block.stop - block.start,), torch.uint8).zero_() for block in blocks}
        self._by_dtype: dict[torch.dtype, tuple[list[int], list[Tensor]]] = {}
        for block in blocks:
            for index in block.indices:
                spec = layout.specs[index]
                if spec.nbytes:
                    indices, views = self._by_dtype.setdefault(spec.dtype, ([], []))
                    indices.append(index)
                    views.append(view(self.flat[block.start], layout.offsets[index] - block.start, spec))

    def fill(self, tensors: Sequence[Tensor]) -> None:
        for indices, views in self._by_dtype.values():
            _torch.copy_each(views, [tensors[index] for index in indices])


class SideStream:
    """The stream that empties a stage, and the slots pinned for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pinned: dict[object, Tensor] = {}

    def follow(self) -> None:
        """Order the next work on this stream after what the caller's stream has been given so far."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Run the block's work on this stream, and sleep until it is done."""
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield
            done = torch.cuda.Event(blocking=True)
            done.record()
            done.synchronize()

    def pin(self, slot: object, buffer: Tensor) -> None:
        """Register a slot's memory with the driver. If it refuses, copies still work, through its own buffers."""
        if self._stream is None or self._pinned.get(slot) is buffer:
            return
        with torch.cuda.device(self._device):
            self._unpin(slot)
            self._pinned[slot] = buffer
            if int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), len(buffer), 0)) == 0:
                _PINNED[buffer.data_ptr()] = buffer
            else:
                with contextlib.suppress(RuntimeError):  # The thread's next launch reports the refusal, and clears it.
                    torch.ones(1, device=self._device)

    def close(self) -> None:
        for slot in list(self._pinned):
            self._unpin(slot)

    def _unpin(self, slot: object) -> None:
        buffer = self._pinned.pop(slot, None)
        if buffer is not None and _PINNED.pop(buffer.data_ptr(), None) is not None:
            torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())


def word_sums(flat: Tensor) -> Tensor:
    """Hash bytes where they lie: sums of 32-bit words times random 64-bit keys. A change escapes 1 time in 2**32."""
    keys = _keys(flat.device)
    return torch.stack([(words * keys[: len(words)]).sum() for words in flat.view(torch.int32).split(_KEY_WORDS)])


@functools.cache
def _keys(device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.PCG64(0).random_raw(_KEY_WORDS).view(np.int64)).to(device)
