"""A device that is really the CPU, so that code for GPU tensors can be tested without a GPU.

A tensor is on the device if its storage is marked. Such a tensor says so in `device` and `is_cpu`, passes the mark on
to what is computed from it, and refuses `numpy()` and the copies that CUDA gets wrong. This patches torch for good: use
it only in a rank's own process.
"""

import threading

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = torch.device("cpu", 1)
_HOST = torch.device("cpu", 0)  # differs from "cpu", so torch copies
_real = torch._C.TensorBase


def is_on_device(tensor):
    return getattr(_storage_of(tensor), "on_device", False)


def install():
    Tensor.is_cpu = property(lambda self: _real.is_cpu.__get__(self) and not is_on_device(self))
    Tensor.device = property(lambda self: DEVICE if is_on_device(self) else _real.device.__get__(self))
    Tensor.to, Tensor.numpy = _to, _numpy
    Tensor.cpu = lambda self: _to(self, "cpu")
    for name in ("tensor", "as_tensor", "sparse_coo_tensor", "sparse_compressed_tensor"):
        setattr(torch, name, _taking_device(getattr(torch, name)))
    _Marking().__enter__()
    run = threading.Thread.run

    def run_marking(thread):
        with _Marking():
            run(thread)

    threading.Thread.run = run_marking


class _Marking(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten.copy_.default:
            _check_copy(*args[:2])
        result = op(*args, **kwargs)
        if op.is_view and not torch.is_inference_mode_enabled():  # there, ops that only may be views come here too
            return result
        given = [_storage_of(tensor) for tensor in _tensors_in(args)]
        device = kwargs.get("device") or next((arg for arg in args if type(arg) is torch.device), None)
        if device == DEVICE or (device != _HOST and any(hasattr(storage, "on_device") for storage in given)):
            for tensor in _tensors_in([result]):
                if tensor.layout is not torch.strided or not any(_storage_of(tensor) is storage for storage in given):
                    _mark(tensor)
        return result


def _check_copy(target, source):
    is_lazy = isinstance(source, Tensor) and (source.is_conj() or source.is_neg())
    if is_lazy and not source.is_contiguous() and is_on_device(source) != is_on_device(target):
        raise RuntimeError("between devices, CUDA applies the sign of a strided conj or neg view twice")


def _tensors_in(things):
    for thing in things:
        if isinstance(thing, Tensor):
            yield thing
        elif isinstance(thing, list | tuple):
            yield from _tensors_in(thing)


def _parts_of(tensor):
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        if tensor.is_sparse:
            return [tensor._values(), tensor._indices()]
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
        return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]


def _storage_of(tensor):
    if tensor.is_mkldnn:
        return None
    return (tensor if tensor.layout is torch.strided else _parts_of(tensor)[0]).untyped_storage()


def _mark(tensor):
    for part in [tensor] if tensor.layout is torch.strided else _parts_of(tensor):
        part.untyped_storage().on_device = True


def _to(self, *args, copy=False, **kwargs):
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor):
        device = args[0].device
    if device is not None and device.type == "cpu":
        wanted = device == DEVICE
        device = None if wanted == is_on_device(self) else DEVICE if wanted else _HOST
    return _real.to(self, device=device, dtype=dtype, copy=copy, memory_format=memory_format or torch.preserve_format)


def _numpy(self, *, force=False):
    if is_on_device(self) and not force:
        raise TypeError("can't convert a device tensor to numpy")
    return _real.numpy(self.cpu(), force=force)


def _taking_device(make):
    """These constructors place their result where no dispatch mode sees it."""

    def made(*args, device=None, **kwargs):
        return make(*args, **kwargs).to(DEVICE) if device == DEVICE else make(*args, device=device, **kwargs)

    return made
