"""Every call to CUDA: devices, streams, events, pinned memory and generators. No other module makes one."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from dualplane import _torch

Stream: TypeAlias = "torch.cuda.Stream"
Event: TypeAlias = "torch.cuda.Event"

_DRIVER = "libcuda.so.1"
_NOT_INITIALIZED = 3  # CUDA_ERROR_NOT_INITIALIZED
_IGNORE_OTHER_THREADS = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL

# Devices


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def is_available() -> bool:
    return torch.cuda.is_available()


def is_initialised() -> bool:
    return bool(torch.cuda.is_initialized())


def device_count() -> int:
    return torch.cuda.device_count()


def gpu(index: int) -> torch.device:
    return torch.device("cuda", index)


def current_device() -> torch.device:
    """The GPU that is current. Asking does not initialise CUDA."""
    return gpu(torch.cuda.current_device() if is_initialised() else 0)


def set_device(device: torch.device) -> None:
    torch.cuda.set_device(device)


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def uuid_of(device: torch.device) -> str:
    """Each MIG slice of a card has its own."""
    return str(torch.cuda.get_device_properties(device).uuid)


def bus_of(device: torch.device) -> str:
    """The card's PCI address, which its MIG slices share."""
    card = torch.cuda.get_device_properties(device)
    return f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}"


def memory_of(device: torch.device) -> tuple[int, int]:
    """The bytes that torch could still allocate, its own cache included, and the bytes in all."""
    free, total = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free + cached, total


def cuda_version() -> str | None:
    return torch.version.cuda if is_available() else None


def nccl_version() -> tuple[int, ...] | None:
    """That of the library that is loaded, or None if this process cannot use NCCL."""
    if not (dist.is_nccl_available() and is_available()):
        return None
    backend: Any = dist.ProcessGroupNCCL
    return tuple(backend.get_runtime_nccl_version())


def is_driver_initialised() -> bool:
    """Whether anything in this process has initialised CUDA: torch, or another library."""
    try:
        driver = ctypes.CDLL(_DRIVER, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)


# Streams and events


def new_stream(device: torch.device) -> Stream:
    """torch deals streams out of a pool for each priority. Graphs are captured on those of the default one."""
    return torch.cuda.Stream(device, priority=-1)


def current_stream(device: torch.device) -> Stream:
    return torch.cuda.current_stream(device)


def record_event(device: torch.device, *, for_host: bool = False) -> Event:
    """Mark the end of the current stream. A thread that waits for an event `for_host` sleeps, and does not spin."""
    event = torch.cuda.Event(blocking=for_host)
    event.record(current_stream(device))
    return event


def follow(event: Event, device: torch.device) -> None:
    """Order the current stream's later work after the event. The host does not wait."""
    current_stream(device).wait_event(event)


def has_happened(event: Event) -> bool:
    return bool(event.query())


def wait_for(event: Event) -> None:
    """Block this thread until the event has happened. A new thread starts on GPU 0, and could make a context there."""
    with torch.cuda.device(event.device), _beside_graph_capture():
        event.synchronize()


def wait_for_all_streams(device: torch.device) -> None:
    torch.cuda.synchronize(device)


@contextlib.contextmanager
def on_stream(stream: Stream) -> Iterator[None]:
    """Make the stream and its device current, on any thread."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream), _beside_graph_capture():
        yield


def keep_for_current_stream(tensors: Iterable[Tensor], device: torch.device) -> None:
    """Keep the allocator from reusing the memory of those that are on the GPU until this stream is done with it."""
    stream = current_stream(device)
    for tensor in tensors:
        if tensor.is_cuda:
            for part in _torch.plain_parts(tensor):
                part.record_stream(stream)


@contextlib.contextmanager
def _beside_graph_capture() -> Iterator[None]:
    """While the training thread captures a CUDA graph, a wait or an allocation on any other would fail, and ruin it.

    A thread can opt out of that, but torch has no call for it.
    """
    mode = ctypes.c_int(_IGNORE_OTHER_THREADS)
    _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(_DRIVER)


# Pinned memory

_pinned: dict[int, Tensor] = {}  # by address. A mapping must outlive its registration with the driver.


def pin(buffer: Tensor, device: torch.device) -> None:
    """Register a flat host tensor with the driver. If it refuses, copies still work, through its own buffers."""
    with torch.cuda.device(device), _beside_graph_capture():
        if int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)) == 0:
            _pinned[buffer.data_ptr()] = buffer
            return
        with contextlib.suppress(RuntimeError):  # The thread's next launch reports the refusal, and clears it.
            torch.ones(1, device=device)


def unpin(buffer: Tensor, device: torch.device) -> None:
    """Undo `pin`. No copy may be under way, and it can wait for the device."""
    if buffer.data_ptr() in _pinned:
        with torch.cuda.device(device), _beside_graph_capture():
            torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())
        del _pinned[buffer.data_ptr()]


# The default generator


def get_rng_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device)


def set_rng_state(state: Tensor, device: torch.device) -> None:
    torch.cuda.set_rng_state(state, device)
