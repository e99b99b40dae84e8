"""Many tiny CPU tensors of one spec travel as a single tensor, since each would cost more than its bytes do."""

from collections import deque
from itertools import count, repeat

import torch
from torch import Tensor

from dualplane import _torch
from dualplane.codec import Spec
from dualplane.memory.chunks import Chunk, host_bytes
from dualplane.memory.kernels import copy

FEWEST = 16
_LARGEST = 1 << 10  # bytes


class Bundle:
    """The tensors of one spec in a message, and the bytes that carry them end to end."""

    def __init__(self, spec: Spec, tensors: tuple[Tensor, ...]) -> None:
        self.carrier = host_bytes(len(tensors) * spec.nbytes)
        self._spec = spec
        self._tensors = tensors

    def pack(self) -> None:
        dtype, shape, *_ = self._spec
        elements = self.carrier.view(dtype)
        with torch.inference_mode():  # no autograd, and a carrier that was made in inference mode can be written too
            if shape:
                torch.cat(self._tensors, out=elements.view(-1, *shape[1:]))
            else:
                torch.stack(self._tensors, out=elements)

    def unpack(self, *, are_fresh: bool) -> None:
        """Fill the tensors from the carrier. Fresh ones are known to be contiguous, which saves a look at each."""
        if not are_fresh:
            Chunk.joining(self._tensors).unpack(self.carrier)
            return
        nbytes = self._spec.nbytes
        sources = count(self.carrier.data_ptr(), nbytes)
        deque(map(copy, map(Tensor.data_ptr, self._tensors), sources, repeat(nbytes), repeat(False)), maxlen=0)


def is_bundled(spec: Spec, tensors: int) -> bool:
    """Whether so many tensors of a spec make a bundle."""
    is_ordinary = spec.dtype in _torch.BATCHED_DTYPES and spec.memory_format is torch.contiguous_format
    return tensors >= FEWEST and is_ordinary and not spec.on_device and 0 < spec.nbytes <= _LARGEST
