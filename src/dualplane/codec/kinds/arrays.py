"""numpy's values, and long runs of bytes. Their memory travels as a CPU tensor that views it."""

from __future__ import annotations

import math
import re
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dualplane.codec.errors import Unsendable
from dualplane.codec.kinds.kind import CONTENT, Dense, Kind, NoneType, Parts, atom
from dualplane.codec.skeleton import LARGE
from dualplane.codec.specs import checked_shape

_TORCH_HAS = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()))  # noqa: SIM905
_TYPE_CODE = re.compile(r"[<>|](?:[biufcSUV]\d+|[mM]8(?:\[\w+\])?|[OqQT])")
_SCALARS = tuple({np.dtype(code).type for code in np.typecodes["All"]} - {np.object_})


def describe_dtype(dtype: np.dtype[Any]) -> Any:
    """A type code, `[base, shape]` for a subarray, or a dict for a structure."""
    if dtype.metadata is not None or dtype.type is np.record:
        raise Unsendable(f"the numpy dtype {dtype} has metadata or a record class")
    if dtype.subdtype is not None:
        return [describe_dtype(dtype.subdtype[0]), list(dtype.subdtype[1])]
    if dtype.names is not None and dtype.fields is not None:
        fields: list[Any] = [dtype.fields[name] for name in dtype.names]
        return {
            "names": list(dtype.names),
            "formats": [describe_dtype(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "titles": [field[2] if len(field) > 2 else None for field in fields],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }
    code = "|T" if dtype.char == "T" else dtype.str[0] + dtype.char if dtype.char in "qQ" else dtype.str
    if not _TYPE_CODE.fullmatch(code) or np.dtype(code) != dtype:
        raise Unsendable(f"the numpy dtype {dtype} is not one of numpy's own")
    return code


def _make_dtype(described: Any) -> np.dtype[Any]:
    if type(described) is list:
        base, shape = described
        return np.dtype((_make_dtype(base), checked_shape(shape)))
    if type(described) is dict:
        columns: Any = {name: list.copy(described[name]) for name in ("names", "formats", "offsets", "titles")}
        columns["formats"] = list(map(_make_dtype, columns["formats"]))
        return np.dtype({**columns, "itemsize": described["itemsize"]}, align=described["aligned"] is True)  # type: ignore[call-overload,no-any-return]
    if not _TYPE_CODE.fullmatch(described):
        raise ValueError(f"{described!r:.40} is no numpy type code")
    return np.dtype(described)  # type: ignore[no-any-return]


def _make_raw_dtype(described: Any) -> np.dtype[Any]:
    """A dtype under which any bytes are safe to read."""
    dtype = _make_dtype(described)
    if dtype.hasobject or dtype.subdtype is not None:
        raise ValueError(f"raw bytes cannot have the numpy dtype {dtype}")
    return dtype


def view_array(array: NDArray[Any]) -> torch.Tensor:
    """A tensor over the memory of `array`, which has no negative stride.

    Where torch lacks the dtype, the tensor holds each element's bytes along one more dimension.
    """
    shape, strides, code = array.shape, array.strides, array.dtype.str
    if array.dtype not in _TORCH_HAS or not array.flags.aligned or any(step % array.itemsize for step in strides):
        shape, strides, code = (*shape, array.itemsize), (*strides, 1), "|u1"
    elif array.flags.writeable and array.dtype.char not in "qQ":
        return torch.from_numpy(array)
    # Declared writable, since torch has no read-only tensors and warns of such arrays. Senders only read.
    interface = {"version": 3, "data": (array.ctypes.data, False), "shape": shape, "strides": strides, "typestr": code}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)))


def _memory_of(tensor: torch.Tensor) -> NDArray[Any]:
    """The elements of a received tensor, as one contiguous buffer."""
    if type(tensor) is not torch.Tensor:
        raise ValueError("its bytes are missing")
    return tensor.contiguous().numpy()


def _open_array(array: NDArray[Any]) -> Parts:
    fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    fields = [describe_dtype(array.dtype), list(array.shape), fortran]
    rows = array.T if fortran else array
    if array.dtype.hasobject:
        if array.dtype.names is not None:
            raise Unsendable("it is a structured numpy array with Python objects in its fields")
        return [*fields, rows.ravel().tolist()], {}
    if min(rows.strides, default=0) < 0:
        rows = rows.copy()
    return [*fields, None], {CONTENT: Dense(view_array(rows), borrowed=True)}


def _build_array(
    _cls: type, children: dict[str, Any], described: Any, sizes: list[int], fortran: bool, objects: list[Any] | None
) -> NDArray[Any]:
    shape = checked_shape(sizes)
    order: Any = "F" if fortran else "C"
    if objects is not None:
        if described not in ("|O", "|T"):
            raise ValueError("it holds Python objects, but its dtype does not")
        flat = np.empty(len(objects), described)
        for index, item in enumerate(objects):
            flat[index] = item
        return flat.reshape(shape, order=order)
    dtype, memory = _make_raw_dtype(described), _memory_of(children[CONTENT])
    if memory.nbytes != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{memory.nbytes} bytes do not make a {dtype} array of shape {shape}")
    return np.ndarray(shape, dtype, memory, order=order)


def _take_scalar(scalar: Any) -> list[Any]:
    if isinstance(scalar, str | bytes):  # as arrays, these would lose their trailing NULs
        return [None, str.__str__(scalar) if isinstance(scalar, str) else bytes(memoryview(scalar))]
    if scalar.dtype.hasobject:
        raise Unsendable("it is a structured numpy scalar with Python objects in its fields")
    return [describe_dtype(scalar.dtype), scalar.tobytes()]


def _make_scalar(described: Any, data: Any) -> Any:
    if described is None:
        return np.str_(data) if type(data) is str else np.bytes_(data)
    dtype = _make_raw_dtype(described)
    if len(data) != dtype.itemsize:
        raise ValueError(f"{len(data)} bytes do not make a {dtype}")
    return np.ndarray((), dtype, bytearray(data))[()]


def _open_buffer(data: Any) -> Parts:
    if type(data) is str:
        data = data.encode("utf-8", "surrogatepass")
    if len(data) < LARGE:
        return (), {CONTENT: bytes(data)}
    return (), {CONTENT: Dense(view_array(np.frombuffer(data, np.uint8)), borrowed=True)}


def _build_buffer(cls: type, children: dict[str, Any]) -> Any:
    content = children[CONTENT]
    memory = content if type(content) is bytes else _memory_of(content).data
    return str(memory, "utf-8", "surrogatepass") if cls is str else cls(memory)


ARRAY = Kind(
    50,
    _open_array,
    _build_array,
    (object, list, bool, (list, NoneType)),
    dict,
    types=(np.ndarray,),
    opaque=True,
    shared=True,
)
_DTYPES = tuple(cls for cls in vars(np.dtypes).values() if isinstance(cls, type) and issubclass(cls, np.dtype))

KINDS = (
    ARRAY,
    atom(51, _SCALARS, (object, (bytes, str)), _take_scalar, _make_scalar),
    atom(52, _DTYPES, (object,), lambda dtype: [describe_dtype(dtype)], _make_dtype),
    Kind(53, _open_buffer, _build_buffer, children=dict, types=(bytes,), opaque=True),
    Kind(54, _open_buffer, _build_buffer, children=dict, types=(bytearray,), opaque=True),
    Kind(55, _open_buffer, _build_buffer, children=dict, types=(str,), opaque=True),
)
