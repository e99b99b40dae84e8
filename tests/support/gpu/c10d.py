"""Puts the simulated ProcessGroupNCCL behind torch's process groups and c10d's operators."""

import collections

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup

from tests.support.gpu import streams
from tests.support.gpu.nccl import ProcessGroupNCCL

_backends = {}  # by process group
_works = collections.deque(maxlen=1000)  # C++ holds only its own half of a Python object


def install():
    """The backend is no C++ one, so a process group's methods look for it first, and its operators come here."""
    for module in (dist, dist.distributed_c10d):
        module.ProcessGroupNCCL = module.ProcessGroupNCCL2 = ProcessGroupNCCL
    dist.distributed_c10d._NCCL_AVAILABLE = True
    group, real = dist.ProcessGroup, dict(vars(dist.ProcessGroup))

    def register(self, place, kind, backend=None):
        if isinstance(backend, ProcessGroupNCCL):
            _backends[self] = backend
            backend.bind(self.bound_device_id)
            real["_register_backend"].__get__(self)(place, kind, _placeholder(backend.rank, backend.size))
        else:
            real["_register_backend"].__get__(self)(place, kind, backend)

    def get(self, place):
        is_nccl = place.type == "cuda" and self in _backends
        return _backends[self] if is_nccl else real["_get_backend"].__get__(self)(place)

    def forwarding(name, is_for_all):
        def method(self, *args):
            if is_for_all or self not in _backends:
                result = real[name].__get__(self)(*args)
            return getattr(_backends[self], name)(*args) if self in _backends else result

        method.__code__ = method.__code__.replace(co_name=name)  # or pybind takes it for an override, and calls it
        return method

    group._register_backend, group._get_backend = register, get
    for name in ("abort", "shutdown"):
        setattr(group, name, forwarding(name, is_for_all=True))
    for name in ("_start_coalescing", "_end_coalescing", "set_timeout"):
        setattr(group, name, forwarding(name, is_for_all=False))


def _placeholder(rank, size):
    """What C++ asks for a group's rank, size and name."""
    return FakeProcessGroup._create_internal(rank, size)


def dispatch(call):
    """Run one of c10d's operators."""
    arguments = call.arguments
    backend = _backends.get(group := dist.ProcessGroup.unbox(arguments["process_group"]))
    has_gloo = torch.device("cpu") in group._device_types
    if backend is not None and (call.on_device or not has_gloo):
        work = getattr(backend, call.op._opname.strip("_"))(**arguments)
        _works.append(work)
        return work.boxed() if len(call.traits.returned) == 1 else (next(iter(arguments.values())), work.boxed())
    if not call.on_device:
        return call.run()
    streams.current().synchronize("gloo's copy of a device tensor")
    result = call.run()
    dist.Work.unbox(result if len(call.traits.returned) == 1 else result[-1]).wait()
    return result
