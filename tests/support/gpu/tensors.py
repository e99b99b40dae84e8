"""Tensors that say they are on the GPU, and the ways of reading or placing one that no operator stands for.

To C++ they are CPU tensors. So it is told of the host by the device `HOST`, and where it makes a tensor "on the same
device" as another, the launcher works out which that is.
"""

import functools

import torch
import torch.distributed as dist
from torch import Tensor

from tests.support.gpu import memory, streams
from tests.support.gpu.kernels import HOST, caller, page_locked, placing, tensors_in
from tests.support.gpu.memory import block_of
from tests.support.gpu.streams import device

_real = torch._C.TensorBase
_FACTORIES = "empty empty_strided zeros ones full eye arange linspace rand randn randint randperm scalar_tensor"
_VIEWS = "view detach narrow as_strided t transpose permute expand unbind"
_LIKES = ("empty", "zeros", "ones", "full", "rand", "randn")


def install():
    Tensor.device = property(lambda self: block.device if (block := _block(self)) else _real.device.__get__(self))
    Tensor.is_cpu = property(lambda self: _real.is_cpu.__get__(self) and not _block(self))
    Tensor.is_cuda = property(lambda self: bool(_block(self)))
    Tensor.to, Tensor.numpy, Tensor.record_stream = _to, _numpy, _record_stream
    Tensor.cpu = lambda self: _to(self, "cpu")
    Tensor.cuda = lambda self, device=None, non_blocking=False: _to(self, "cuda", non_blocking=non_blocking)
    Tensor.tolist = lambda self: _real.tolist(self.detach().cpu() if self.is_cuda else self)
    Tensor.is_pinned = memory.is_pinned
    Tensor.pin_memory = lambda self: self if self.is_pinned() else page_locked(self.clone())
    Tensor.new_tensor = lambda self, data, **how: torch.tensor(
        data, **{"dtype": self.dtype, "device": self.device} | how
    )
    for name in ("__repr__", "__reduce_ex__"):
        setattr(Tensor, name, _from_the_host(getattr(Tensor, name)))
    Tensor.__deepcopy__ = _on_device(_deepcopy, Tensor.__deepcopy__)
    torch.UntypedStorage.resize_ = _resize_storage
    for name in _FACTORIES.split():
        setattr(torch, name, _knowing_its_place(getattr(torch, name)))
    for name in _LIKES:
        setattr(torch, f"{name}_like", _telling_the_host_apart(getattr(torch, f"{name}_like")))
    for name in _LIKES[:4]:
        setattr(Tensor, f"new_{name}", _telling_the_host_apart(getattr(Tensor, f"new_{name}")))
    for name in ("tensor", "as_tensor"):
        setattr(torch, name, _made_on_the_host(getattr(torch, name)))
    for name in ("sparse_coo_tensor", "sparse_compressed_tensor"):
        setattr(torch, name, _made_of_parts(getattr(torch, name)))
    for name in _VIEWS.split():
        setattr(Tensor, name, _unwatched(getattr(_real, name)))
    Tensor._make_wrapper_subclass = staticmethod(_wrapper)
    _place_what_cpp_makes()


def _block(tensor):
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        local = getattr(tensor, "_local_tensor", None)
        return None if local is None else _block(local)
    return block_of(tensor)


def _unwatched(view):
    """Views launch nothing, and are most of all calls, so keeping them from the launcher saves much time."""

    def viewed(self, *args, **kwargs):
        if type(self) is not Tensor:
            return view(self, *args, **kwargs)
        with torch._C._DisableTorchDispatch():
            return view(self, *args, **kwargs)

    return viewed


def _is_gpu(place):
    return place is not None and (isinstance(place, int) or torch.device(place).type == "cuda")


class _Move(torch.autograd.Function):
    """A copy between the host and the device, whose gradient goes the other way."""

    @staticmethod
    def forward(node, tensor, place, options):
        node.origin = tensor.device, tensor.dtype
        return _real.to(tensor, device=place, copy=True, **options)

    @staticmethod
    def backward(node, gradient):
        return gradient.to(*node.origin), None, None


def _to(self, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    elif args and type(args[0]) is int:
        args = "cuda", *args[1:]
    place, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    options = {"dtype": dtype, "non_blocking": non_blocking, "memory_format": memory_format or torch.preserve_format}
    if place is None or place.type == self.device.type:
        return _real.to(self, copy=copy, **options)
    place = {"cuda": torch.device("cuda", device.index), "cpu": HOST}.get(place.type, place)
    if self.requires_grad and torch.is_grad_enabled():
        return _Move.apply(self, place, options)
    return _real.to(self, device=place, copy=True, **options)


def _numpy(self, *, force=False):
    if self.is_cuda and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    if not self.is_cuda:
        memory.check_host_access(self, False, "numpy()")
    return _real.numpy(self.detach().cpu() if self.is_cuda else self, force=force)


def _record_stream(self, stream):
    """ATen/native/native_functions.yaml has a kernel for dense CUDA tensors only. The real dispatcher, which comes
    first, refuses conj and neg views."""
    _real.record_stream(self, torch.Stream(device="cpu"))
    if self.layout is not torch.strided or not self.is_cuda:
        raise RuntimeError(f"Could not run 'aten::record_stream' with a {self.layout} tensor on {self.device}")
    block_of(self).recorded.add(stream)


def _from_the_host(method):
    return lambda self, *args, **kwargs: method(self.detach().cpu() if self.is_cuda else self, *args, **kwargs)


def _on_device(method, otherwise):
    return lambda self, *args: (method if self.is_cuda else otherwise)(self, *args)


def _deepcopy(self, memo):
    return memo.setdefault(id(self), self.detach().clone().requires_grad_(self.requires_grad))


def _resize_storage(self, nbytes):
    if hasattr(self, "block"):  # pending jobs need the old memory
        for stream in list(self.block.accesses):
            stream.catch_up()
    return torch._C.StorageBase.resize_(self, nbytes)


def _knowing_its_place(make):
    @functools.wraps(make)
    def made(*args, **kwargs):
        if type(kwargs.get("device")) is int:
            kwargs["device"] = "cuda"
        with placing("host"):
            return make(*args, **kwargs)

    return made


def _telling_the_host_apart(make):
    def made(*args, device=None, **kwargs):
        is_host = device is not None and torch.device(device).type == "cpu"
        return make(*args, device=HOST if is_host else device, **kwargs)

    return made


def _made_on_the_host(make):
    """torch/csrc/utils/tensor_new.cpp, `internal_new_from_data`: it fills a CPU tensor, and then copies it."""

    def made(data, *args, device=None, requires_grad=False, **kwargs):
        if isinstance(data, Tensor) and device is not None:
            data, device = data.to(device), None
        with placing("host"):
            tensor = make(data, *args, device=None if _is_gpu(device) else device, **kwargs)
        tensor = tensor.to(device) if _is_gpu(device) else tensor
        return tensor.requires_grad_() if requires_grad else tensor

    return made


def _made_of_parts(make):
    """These constructors read their indices directly, so all pending work has to have run."""

    def made(*args, device=None, **kwargs):
        if not (_is_gpu(device) or (device is None and any(part.is_cuda for part in tensors_in(args)))):
            return make(*args, device=device, **kwargs)
        streams.current().catch_up()
        with streams.unseen():
            tensor = make(*args, **kwargs)
        if not all(part.is_cuda for part in tensors_in(args)) or not tensors_in(args):
            with streams.unseen():
                tensor = tensor.clone()
        memory.allocate(tensor)
        return tensor

    return made


def _wrapper(cls, *args, device=None, **kwargs):
    return _real._make_wrapper_subclass(cls, *args, device="cpu" if _is_gpu(device) else device, **kwargs)


def _place_what_cpp_makes():
    """DDP's reducer puts its buckets on its parameters' device, and optimizers ask C++ which that is."""
    make_reducer, rebuild = dist.Reducer.__init__, dist.Reducer._rebuild_buckets
    group = torch._C._group_tensors_by_device_and_dtype
    verify = dist._verify_params_across_processes
    places = {}

    def made(reducer, parameters, *args, **kwargs):
        places[id(reducer)] = "device" if parameters[0].is_cuda else "host"
        with placing(places[id(reducer)]):
            make_reducer(reducer, parameters, *args, **kwargs)

    def rebuilt(reducer):
        with placing(places[id(reducer)]):
            return rebuild(reducer)

    def grouped(*args):
        return {(lists[0][0].device, dtype): (lists, at) for (_, dtype), (lists, at) in group(*args).items()}

    def verified(group, parameters, *args):
        caller.reads_directly = True
        try:
            with placing("device" if parameters[0].is_cuda else "host"):
                verify(group, parameters, *args)
        finally:
            caller.reads_directly = False

    dist._verify_params_across_processes = verified
    dist.Reducer.__init__, dist.Reducer._rebuild_buckets = made, rebuilt
    torch._C._group_tensors_by_device_and_dtype = grouped
