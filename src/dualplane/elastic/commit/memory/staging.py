"""Device tensors on their way to a slot: packed on the training stream, then sent to pinned memory beside it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from dualplane import _torch, accelerator
from dualplane.codec import Placement
from dualplane.elastic.commit.memory.layout import Block, SlotLayout
from dualplane.elastic.snapshot import view

_KEY_WORDS = 1 << 21
_BATCH_BYTES = 16 << 20


def has_room(device: torch.device, nbytes: int) -> bool:
    """Whether a lasting copy of `nbytes` is unlikely to starve training, which may not have peaked yet."""
    free, total = accelerator.memory_of(device)
    return nbytes <= min(total // 16, free // 2)


class StagingBuffer:
    """Flat copies of some blocks, which stay as they are while training goes on."""

    def __init__(self, placement: Placement, layout: SlotLayout, blocks: Sequence[Block]) -> None:
        self._device = placement.device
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
        """Copy on the current stream. Another stream must follow `filled` before it reads."""
        for indices, views in self._by_dtype.values():
            _torch.copy_each(views, [tensors[index] for index in indices])
        self.filled = accelerator.record_event(self._device)


class CopyStream:
    """The side stream that empties stages, and the slots that are pinned for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = accelerator.new_stream(device)
        self._pinned: dict[object, Tensor] = {}

    def pin(self, slot: object, buffer: Tensor) -> None:
        if (old := self._pinned.get(slot)) is not buffer:
            if old is not None:
                accelerator.unpin(old, self._device)
            self._pinned[slot] = buffer
            accelerator.pin(buffer, self._device)

    def empty(self, stage: StagingBuffer, block: Block, into: Tensor) -> None:
        """Copy a block into host memory. It sleeps until that is done."""
        with accelerator.on_stream(self._stream):
            accelerator.follow(stage.filled, self._device)
            into.copy_(stage.flat[block.start], non_blocking=True)
            accelerator.wait_for(accelerator.record_event(self._device, for_host=True))

    def close(self) -> None:
        while self._pinned:
            accelerator.unpin(self._pinned.popitem()[1], self._device)


def sum_up(parts: Sequence[Tensor]) -> Tensor:
    """A fingerprint of some flat tensors, on its way to the host behind the current stream's work."""
    sums = []
    for batch in _batches(parts):
        flat = torch.cat(batch).view(torch.uint8)
        sums.append(_word_sums(torch.cat([flat, flat.new_zeros(-len(flat) % 4)]) if len(flat) % 4 else flat))
    return torch.cat(sums).to("cpu", non_blocking=True)


def _batches(parts: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of one dtype, which are small enough to copy."""
    open_runs: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for part in parts:
        for piece in part.split(_BATCH_BYTES // part.itemsize) if part.nbytes > _BATCH_BYTES else (part,):
            run, size = open_runs.pop(piece.dtype, ([], 0))
            run.append(piece if piece.dtype in _torch.BATCHED_DTYPES else piece.view(torch.uint8))
            if size + piece.nbytes >= _BATCH_BYTES:
                yield run
            else:
                open_runs[piece.dtype] = run, size + piece.nbytes
    yield from (run for run, _ in open_runs.values())


def _word_sums(flat: Tensor) -> Tensor:
    """Hash bytes where they lie: sums of 32-bit words times random 64-bit keys. A change escapes 1 time in 2**32."""
    keys = _keys(flat.device)
    return torch.stack([(words * keys[: len(words)]).sum() for words in flat.view(torch.int32).split(_KEY_WORDS)])


@functools.cache
def _keys(device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.PCG64(0).random_raw(_KEY_WORDS).view(np.int64)).to(device)
