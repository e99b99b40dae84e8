"""How messages write a place in a value, and what is there."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from dualplane.codec.kinds.custom import PICKLED
from dualplane.codec.kinds.kind import CONTENT, Kind
from dualplane.codec.kinds.repeats import SCALARS, Repeats


def step(kind: Kind, key: Any) -> str:
    """One step of a path, from a container of this kind to its child: `[0]`, `['loss']` or `.weight`."""
    if kind is PICKLED:
        return f"<pickled>[{key}]"
    if kind.children is dict and kind.attributes and type(key) is str:
        return "" if key == CONTENT else f".{key}"
    is_printable = type(key) in SCALARS or not Repeats(printing=True).are_excessive((key,))
    text = _key_text(key) if is_printable else f"<{type(key).__qualname__}>"
    return f"[{text if len(text) <= 200 else text[:200] + '...'}]"


def _key_text(key: Any) -> str:
    """`repr`, except where that would read a tensor or refuse a long integer."""
    if type(key) is tuple:
        return f"({', '.join(map(_key_text, key))}{',' * (len(key) == 1)})"
    if isinstance(key, torch.Tensor):
        return f"<{describe(key)}>"
    return hex(key) if type(key) is int and key.bit_length() > 256 else repr(key)


def type_name(cls: type) -> str:
    """`int` or `package.module.Class`."""
    return cls.__qualname__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__qualname__}"


def describe_tensor(dtype: Any, shape: Iterable[int], layout: torch.layout = torch.strided) -> str:
    """`float32[2, 8]` or `sparse_coo float32[2, 8]`."""
    text = f"{dtype}{list(shape)}" if layout is torch.strided else f"{layout} {dtype}{list(shape)}"
    return text.replace("torch.", "")


def describe(leaf: Any) -> str:
    """A few words on a leaf: `float32[8]`, `numpy int64[2, 3]`, `int`, `None`."""
    if isinstance(leaf, torch.Tensor) and not (leaf.is_nested or torch.nn.parameter.is_lazy(leaf)):
        return describe_tensor(leaf.dtype, leaf.shape, leaf.layout)
    if isinstance(leaf, np.ndarray):
        return f"numpy {describe_tensor(leaf.dtype, leaf.shape)}"
    if isinstance(leaf, np.generic):
        return f"numpy {leaf.dtype}"
    return "None" if leaf is None else type(leaf).__qualname__
