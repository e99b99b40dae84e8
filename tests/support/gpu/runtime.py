"""The functions of `torch.cuda` and `torch.accelerator`, and the driver's."""

import contextlib
import ctypes
import os
import threading
import time
import types

import torch

from tests.support.gpu import CYCLES_A_SECOND, memory, simulated_count, streams
from tests.support.gpu.kernels import philox, tensors_in
from tests.support.gpu.streams import device, mine

_MEMORY = 80 << 30
_GLOBAL_CAPTURE_MODE = 0
_ALREADY_REGISTERED, _NOT_REGISTERED, _NOT_INITIALIZED = 712, 713, 3


def install():
    shared = {
        "is_available": lambda: True,
        "device_count": simulated_count,
        "current_stream": streams.current,
        "synchronize": _synchronize,
    }
    vars(torch.accelerator).update(
        shared,
        current_accelerator=lambda check_available=False: torch.device("cuda"),
        current_device_index=lambda: device.index,
        set_device_index=_set_device,
    )
    vars(torch.cuda).update(
        shared,
        _lazy_init=lambda: setattr(_Driver, "is_initialised", True),
        is_initialized=lambda: _Driver.is_initialised,
        current_device=lambda: device.index,
        set_device=_set_device,
        device=lambda index: contextlib.nullcontext(),
        get_device_name=lambda index=None: "simulated GPU",
        get_device_properties=properties,
        is_bf16_supported=lambda **options: True,
        mem_get_info=lambda index=None: (_MEMORY, _MEMORY),
        memory_reserved=lambda index=None: 0,
        memory_allocated=lambda index=None: 0,
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.making_current,
        default_stream=lambda index=None: streams.DEFAULT,
        set_sync_debug_mode=lambda mode: setattr(mine, "may_wait", mode in (0, "default")),
        _sleep=_sleep,
        get_rng_state=philox.get_state,
        set_rng_state=philox.set_state,
        manual_seed=philox.manual_seed,
        manual_seed_all=philox.manual_seed,
        cudart=lambda: _Runtime,
        CUDAGraph=_Graph,
        graph=_Graph.capturing,
        is_current_stream_capturing=lambda: streams.current().is_capturing(),
    )
    _install_futures()
    load = ctypes.CDLL
    ctypes.CDLL = lambda name, *args, **how: _Driver if name == "libcuda.so.1" else load(name, *args, **how)


def _install_futures():
    """ATen/core/ivalue_inl.h, `Future::markCompleted`: one that has devices records an event on the current stream."""
    make, complete = torch.futures.Future.__init__, torch.futures.Future.set_result

    def made(future, *, devices=None):
        make(future)
        future.has_devices = bool(devices)

    def completed(future, value):
        for tensor in tensors_in(value) if future.has_devices else ():
            memory.block_of(tensor).future = streams.current().record_event()
        complete(future, value)

    torch.futures.Future.__init__, torch.futures.Future.set_result = made, completed


def properties(place=None):
    """With SIMULATED_GPU_MIG set, the devices are slices of one GPU."""
    index = place.index if isinstance(place, torch.device) and place.index is not None else device.index
    bus = 0 if os.environ.get("SIMULATED_GPU_MIG") else index
    place = {"uuid": f"simulated-{index}", "pci_domain_id": 0, "pci_bus_id": bus, "pci_device_id": 0}
    return types.SimpleNamespace(**place, major=9, minor=0)


def _set_device(place):
    device.index = place if isinstance(place, int) else torch.device(place).index
    _Driver.is_initialised = True


def _synchronize(place=None):
    for stream in list(streams.every_stream):
        stream.synchronize("torch.cuda.synchronize()")


def _sleep(cycles):
    stream, ends = streams.current(), []
    stream.enqueue(lambda: ends.append(time.monotonic() + cycles / CYCLES_A_SECOND))
    stream.enqueue(lambda: None, lambda: stream.is_awaited or time.monotonic() > ends[0])


class _Runtime:
    """CUDA's runtime API, "Memory Management"."""

    @staticmethod
    def cudaHostRegister(address, nbytes, flags):
        device.make_unsafe_call("cudaHostRegister")
        if any(at < address + nbytes and address < at + size for at, size in memory.pinned.items()):
            return _ALREADY_REGISTERED
        memory.pinned[address] = nbytes
        return 0

    @staticmethod
    def cudaHostUnregister(address):
        device.make_unsafe_call("cudaHostUnregister")
        if address not in memory.pinned:
            return _NOT_REGISTERED
        memory.check_host_range(address, address + memory.pinned.pop(address), True, "cudaHostUnregister")
        return 0


class _Driver:
    """libcuda."""

    is_initialised = False

    @staticmethod
    def cuDeviceGetCount(count):
        return 0 if _Driver.is_initialised else _NOT_INITIALIZED

    @staticmethod
    def cuThreadExchangeStreamCaptureMode(pointer):
        mode = pointer._obj
        mine.ignores_captures, mode.value = mode.value != _GLOBAL_CAPTURE_MODE, int(mine.ignores_captures)
        return 0


class _Graph:
    """A CUDA graph: the kernels of one stream, kept to be launched again."""

    def __init__(self):
        self.stream, self.thread, self.kernels = streams.Stream(), threading.current_thread(), []

    @contextlib.contextmanager
    def capturing(self):
        """As torch/cuda/graphs.py, `graph.__enter__`."""
        _synchronize()
        device.capture = self
        try:
            with streams.making_current(self.stream):
                yield
        finally:
            device.capture = None

    def replay(self):
        stream = streams.current()
        with device.lock, streams.unseen():
            for job, regions in self.kernels:
                stream.enqueue(job)
                for region, is_write in regions:
                    region.storage.block.recorded.add(stream)  # a graph has a pool of its own
                    memory.access(region.tensor(), stream, is_write, "a graph")
