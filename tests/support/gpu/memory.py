"""Device memory and pinned memory, and the rules for their use. Call these with the device's lock held.

Device memory is really the CPU's: a storage is on the device if it has a `block`.
"""

import ctypes
from typing import NamedTuple

import torch

from tests.support.gpu import faults, streams
from tests.support.gpu.streams import device, unseen

GARBAGE = 0xFF  # NaN, in every float type
_empty = torch.empty
_at_risk = {}  # the storages that a stream other than their own may still be using
_in_flight = []
pinned = {}  # the registered ranges of host memory: bytes by address


class Block:
    """One allocation of the caching allocator, which belongs to the stream that was current when it was made."""

    def __init__(self, nbytes):
        self.device, self.home = torch.device("cuda", device.index), streams.current()
        # It may have had an earlier owner, whose work on the same stream is still pending.
        self.accesses = {self.home: {(0, nbytes, True): self.home.tick}}
        self.visitors = {}  # the other streams' latest uses
        self.recorded = set()
        self.future = None  # the event that a future of this memory stands for


class Region(NamedTuple):
    """A tensor's place and layout at a launch. Unlike a tensor, it does not count as a user of the storage."""

    storage: torch.UntypedStorage
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, tensor):
        layout = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        return cls(tensor.untyped_storage(), *layout, tensor.is_conj(), tensor.is_neg())

    def tensor(self):
        tensor = _empty(0, dtype=self.dtype).set_(self.storage, self.offset, self.shape, self.strides)
        if self.is_conj or self.is_neg:
            torch._C._set_conj(tensor, self.is_conj)
            torch._C._set_neg(tensor, self.is_neg)
        return tensor


def parts_of(tensor):
    """The dense tensors that hold a tensor's data."""
    if tensor.layout is torch.strided:
        return [tensor]
    with unseen():
        if tensor.is_sparse:
            return [tensor._values(), tensor._indices()]
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
        if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    return []


def storage_of(tensor):
    if tensor.layout is torch.strided:
        return tensor.untyped_storage()
    return next((part.untyped_storage() for part in parts_of(tensor)), None)


def block_of(tensor):
    return getattr(storage_of(tensor), "block", None)


def allocate(tensor):
    """Take a new tensor's memory to be on the device."""
    for part in parts_of(tensor):
        storage = part.untyped_storage()
        if not hasattr(storage, "block"):
            storage.block, storage.is_unplaced = Block(storage.nbytes()), False


def spoil(tensor):
    """Fill a tensor that has no gaps with garbage."""
    ctypes.memset(tensor.data_ptr(), GARBAGE, tensor.nbytes)


def span_of(tensor):
    """The first byte of its storage that a tensor touches, and the one after the last."""
    start = tensor.storage_offset() * tensor.itemsize
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def follow_futures(tensors, stream):
    """ATen/core/ivalue_inl.h, `Future::synchronizeWithCurrentStreams`: whoever takes a future's value waits for its
    events. That happens in C++, out of sight, so here the first use of the value on a stream does the waiting."""
    for tensor in tensors:
        event = block_of(tensor).future
        if event is not None and not stream.follows(event.stream, event.tick):
            stream.wait_event(event)


def access(tensor, stream, is_write, what):
    """Note that the stream's latest job reads or writes a device tensor.

    torch's notes/cuda.rst, "CUDA streams": with a stream that is not the default, "it is the user's responsibility to
    ensure proper synchronization". torch/cuda/_sanitizer.py checks the same rule on real hardware.
    """
    for part in parts_of(tensor):
        storage, (start, stop) = part.untyped_storage(), span_of(part)
        block = getattr(storage, "block", None)
        if block is None or start == stop:
            continue
        if _races(block, stream, start, stop, is_write):
            verb = "writes" if is_write else "reads"
            faults.report(f"{what} {verb} memory that another stream may be using, and no event orders the two")
        block.accesses.setdefault(stream, {})[start, stop, is_write] = stream.tick
        visit(storage, stream)


def _races(block, stream, start, stop, is_write):
    for other, accesses in list(block.accesses.items()):
        if other is stream:
            continue
        for (low, high, has_written), tick in list(accesses.items()):
            if tick <= other.known:
                del accesses[low, high, has_written]
            elif (is_write or has_written) and low < stop and start < high and not stream.follows(other, tick):
                return True
    return False


def visit(storage, stream):
    if stream is not storage.block.home:
        storage.block.visitors[stream] = stream.tick
        _at_risk[id(storage)] = storage


def check_frees():
    """The docs of `Tensor.record_stream`: the allocator knows only of the stream where a tensor was allocated, and
    hands its memory out again as soon as it is freed, unless each other stream was recorded or has been waited for."""
    for storage in list(_at_risk.values()):
        block = storage.block
        is_safe = all(
            stream in block.recorded or block.home.follows(stream, tick) for stream, tick in block.visitors.items()
        )
        is_freed = torch._C._storage_Use_Count(storage._cdata) == 1
        if is_freed and not is_safe:
            faults.report(f"{storage.nbytes()} bytes were freed while another stream may still be using them")
        if is_freed or is_safe:
            del _at_risk[id(storage)]


def is_pinned(tensor):
    storage = storage_of(tensor)
    address = storage.data_ptr()
    return hasattr(storage, "is_page_locked") or any(at <= address < at + nbytes for at, nbytes in pinned.items())


class Transfer:
    """An asynchronous copy to or from pinned memory, which lasts until the host has seen it finish.

    CUDA's runtime API, "API synchronization behavior", and torch's notes/cuda.rst, "Use pinned memory buffers": the
    call returns at once, and the device reads or writes the host's memory at some later time. So a target holds garbage
    until then, and a change to either kind of buffer meanwhile is a fault, whether torch made it or not.
    """

    def __init__(self, host, stream, is_target):
        self.host, self.stream, self.tick, self.is_target = Region.of(host), stream, stream.tick + 1, is_target
        self.start, self.stop = _addresses_of(host)
        check_host_access(host, is_target, "an asynchronous copy")
        with unseen():
            self.values = host.clone()
        if is_target and host.is_contiguous():
            spoil(host)
        self._left = self._bytes()
        _in_flight.append(self)

    def land(self):
        if self._bytes() != self._left:
            faults.report("pinned memory was written while an asynchronous copy may still have been using it")
        if self.is_target:
            with unseen():
                self.host.tensor().copy_(self.values)

    def _bytes(self):
        return ctypes.string_at(self.start, self.stop - self.start)


def check_host_access(tensor, is_write, what):
    if _in_flight and tensor.layout is torch.strided:
        check_host_range(*_addresses_of(tensor), is_write, what)


def check_host_range(start, stop, is_write, what):
    if any((is_write or copy.is_target) and copy.start < stop and start < copy.stop for copy in list(_in_flight)):
        faults.report(f"{what} touches pinned memory that an asynchronous copy may still be using")


def _addresses_of(tensor):
    base = tensor.untyped_storage().data_ptr()
    return [base + at for at in span_of(tensor)]


def _land_transfers():
    for copy in [copy for copy in _in_flight if copy.tick <= copy.stream.known]:
        _in_flight.remove(copy)
        copy.land()


device.before_ordering.append(check_frees)
device.after_waiting.append(_land_transfers)
