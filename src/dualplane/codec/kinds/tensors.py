"""torch's values, other than the dense tensors that the writer and the reader handle themselves."""

from typing import Any

import torch
from torch.nn import Parameter
from torch.torch_version import TorchVersion

from dualplane import _torch
from dualplane.codec.errors import Unsendable
from dualplane.codec.kinds.kind import CONTENT, Dense, NoneType, Parts, content_of, leaf, subclasses, tensor_leaf
from dualplane.codec.kinds.objects import get_attributes, set_attributes
from dualplane.codec.names import inherits
from dualplane.codec.specs import DTYPE_NAMES, checked_shape, dtype_named
from dualplane.memory.strides import ORDINARY, wraps_others


def is_dtensor(cls: type) -> bool:
    return inherits(cls, "torch.distributed.tensor:DTensor")


def require_own_data(tensor: torch.Tensor) -> None:
    """Raise if `tensor` is of a sort that has no elements of its own to send."""
    _refuse_unless_whole(tensor)
    if wraps_others(type(tensor)):
        raise Unsendable(
            f"it is a {type(tensor).__qualname__}, a tensor subclass that keeps its data elsewhere",
            "Send the ordinary tensors inside it, or say how with dp.register_type(cls, to_plain, from_plain).",
        )


def _refuse_unless_whole(tensor: torch.Tensor) -> None:
    if is_dtensor(type(tensor)):
        raise Unsendable("it is a DTensor", "Send `tensor.full_tensor()`, or this rank's shard, `tensor.to_local()`.")
    if torch.nn.parameter.is_lazy(tensor):
        raise Unsendable("it belongs to a lazy module that has not run yet", "Run one forward pass first.")
    if tensor.is_nested:
        raise Unsendable("it is a nested tensor", "Send the list of its parts, `list(tensor.unbind())`.")
    if tensor.is_quantized:
        raise Unsendable(
            "it is a quantized tensor", "Send `tensor.dequantize()`, or `tensor.int_repr()` with its scale."
        )
    if tensor.is_meta:
        raise Unsendable("it is a meta tensor, which has no data", "Give it data, or send its shape and dtype.")
    if tensor.is_mkldnn:
        raise Unsendable("it is an MKL-DNN tensor", "Send `tensor.to_dense()`.")


def unwrapped(value: Any) -> Any:
    """The ordinary tensor that a replicated DTensor, or a functional collective's result, stands for. Else `value`."""
    if type(value) in ORDINARY or not isinstance(value, torch.Tensor):
        return value
    tensor: Any = value
    if is_dtensor(type(tensor)):
        sizes = tensor.device_mesh.shape
        if all(place.is_replicate() or size == 1 for place, size in zip(tensor.placements, sizes, strict=True)):
            tensor = tensor.to_local()
    return _torch.awaited(tensor)


def materialize(tensor: torch.Tensor) -> torch.Tensor:
    """The elements of a tensor that lacks memory, if it has any."""
    if not _torch.is_symbolic_zero(tensor):
        raise Unsendable("its storage has been freed, as FSDP does between uses", "Use it while it holds its data.")
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _flatten_parameter(parameter: Parameter) -> Parts:
    content = Dense(parameter) if parameter.layout is torch.strided else parameter.detach()
    return [parameter.requires_grad], {CONTENT: content}


def _unflatten_parameter(_cls: type, children: dict[str, Any], requires_grad: bool) -> Parameter:
    return Parameter(content_of(children), requires_grad)


def _flatten_subclass(tensor: torch.Tensor) -> Parts:
    require_own_data(tensor)
    requires_grad = tensor.requires_grad and Parameter in type(tensor).__mro__
    return [requires_grad, get_attributes(tensor)], {CONTENT: torch.Tensor.as_subclass(tensor, torch.Tensor)}


def _unflatten_subclass(cls: Any, children: dict[str, Any], requires_grad: bool, attributes: dict[str, Any]) -> Any:
    if wraps_others(cls):
        raise ValueError("it keeps its data elsewhere here")
    tensor = content_of(children).detach().as_subclass(cls)
    if requires_grad:
        torch.Tensor.requires_grad_(tensor)
    return set_attributes(tensor, attributes)


def _is_wrapper(cls: type) -> bool:
    """Whether it is a tensor subclass that tells, as it tells torch's compiler, which tensors it is made of."""
    protocol = ("__tensor_flatten__", "__tensor_unflatten__")
    return torch.Tensor in cls.__mro__ and wraps_others(cls) and all(hasattr(cls, name) for name in protocol)


def _flatten_wrapper(tensor: Any) -> Parts:
    _refuse_unless_whole(tensor)
    _torch.awaited(tensor)
    names, context = tensor.__tensor_flatten__()
    requires_grad = tensor.requires_grad if isinstance(tensor, Parameter) else None
    fields = [context, list(tensor.shape), list(tensor.stride()), requires_grad]
    return fields, {name: getattr(tensor, name) for name in names}


def _unflatten_wrapper(
    cls: Any, inner: dict[str, Any], context: Any, shape: list[int], strides: list[int], requires_grad: bool | None
) -> Any:
    tensor = cls.__tensor_unflatten__(inner, context, torch.Size(checked_shape(shape)), checked_shape(strides))
    if requires_grad is not None:
        return Parameter(tensor, requires_grad)
    return tensor.detach() if tensor.requires_grad else tensor


PARAMETER = tensor_leaf(60, _flatten_parameter, _unflatten_parameter, (bool,), types=(Parameter,))
SUBCLASS = tensor_leaf(61, _flatten_subclass, _unflatten_subclass, (bool, dict), accepts=subclasses(torch.Tensor))
WRAPPER = tensor_leaf(
    67, _flatten_wrapper, _unflatten_wrapper, (object, list, list, (bool, NoneType)), accepts=_is_wrapper
)

KINDS = (
    PARAMETER,
    WRAPPER,
    SUBCLASS,
    leaf(63, torch.dtype, (str,), lambda dtype: [DTYPE_NAMES[dtype]], dtype_named),
    leaf(64, torch.device, (str, (int, NoneType)), lambda device: [device.type, device.index]),
    leaf(65, torch.Size, (list,), lambda size: [list(size)]),
    leaf(66, TorchVersion, (str,), lambda version: [str.__str__(version)]),
)
