"""numpy's values, and long runs of bytes. Their memory travels as a CPU tensor that views it."""

import functools
import math
import re
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dualplane.codec.errors import Unsendable
from dualplane.codec.kinds.kind import CONTENT, Dense, Kind, NoneType, Parts, content_of, leaf, tensor_leaf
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
    return _type_code(dtype, dtype.char)


@functools.lru_cache(maxsize=1024)
def _type_code(dtype: np.dtype[Any], char: str) -> str:
    code = dtype.str
    if char in "qQT":  # `str` does not tell long long from long, and is no code for variable-length strings.
        code = "|T" if char == "T" else code[0] + char
    if not _TYPE_CODE.fullmatch(code) or np.dtype(code) != dtype:
        raise Unsendable(f"the numpy dtype {dtype} is not one of numpy's own")
    return code


def _decode_dtype(described: Any) -> np.dtype[Any]:
    if type(described) is list:
        base, shape = described
        return np.dtype((_decode_dtype(base), checked_shape(shape)))
    if type(described) is dict:
        columns: Any = {name: list.copy(described[name]) for name in ("names", "formats", "offsets", "titles")}
        columns["formats"] = list(map(_decode_dtype, columns["formats"]))
        return np.dtype({**columns, "itemsize": described["itemsize"]}, align=described["aligned"] is True)  # type: ignore[call-overload,no-any-return]
    return _dtype_of_code(described)


@functools.lru_cache(maxsize=1024)
def _dtype_of_code(code: str) -> np.dtype[Any]:
    if not _TYPE_CODE.fullmatch(code):
        raise ValueError(f"{code!r:.40} is no numpy type code")
    return np.dtype(code)


def decode_raw_dtype(described: Any) -> np.dtype[Any]:
    """A dtype under which any bytes are safe to read."""
    dtype = _decode_dtype(described)
    if dtype.hasobject or dtype.subdtype is not None:
        raise ValueError(f"raw bytes cannot have the numpy dtype {dtype}")
    return dtype


def view_array(array: NDArray[Any]) -> torch.Tensor:
    """A tensor over the memory of `array`, which has no negative stride.

    Where torch lacks the dtype, the tensor holds each element's bytes along one more dimension.
    """
    interface: dict[str, Any]
    if array.dtype not in _TORCH_HAS or not array.flags.aligned or any(step % array.itemsize for step in array.strides):
        interface = {"shape": (*array.shape, array.itemsize), "strides": (*array.strides, 1), "typestr": "|u1"}
    elif array.flags.writeable and array.dtype.char not in "qQ":
        return torch.from_numpy(array)
    else:
        interface = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str}
    # Declared writable, since torch has no read-only tensors and warns of such arrays. Senders only read.
    interface |= {"version": 3, "data": (array.ctypes.data, False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)))


def _flatten_array(array: NDArray[Any]) -> Parts:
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


def _unflatten_array(
    _cls: type, children: dict[str, Any], described: Any, sizes: list[int], fortran: bool, objects: list[Any] | None
) -> NDArray[Any]:
    shape = checked_shape(sizes)
    order: Any = "F" if fortran else "C"
    if objects is not None:
        if described not in ("|O", "|T"):
            raise ValueError("it holds Python objects, but its dtype does not")
        if described == "|T" and not all(type(item) is str for item in objects):
            raise ValueError("it is an array of strings that holds something else")
        flat = np.empty(len(objects), described)
        for index, item in enumerate(objects):
            flat[index] = item
        return flat.reshape(shape, order=order)
    dtype = decode_raw_dtype(described)
    memory = content_of(children).contiguous().numpy()
    if memory.nbytes != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{memory.nbytes} bytes do not make a {dtype} array of shape {shape}")
    return np.ndarray(shape, dtype, memory, order=order)


def _encode_scalar(scalar: Any) -> list[Any]:
    if isinstance(scalar, str | bytes):  # as arrays, these would lose their trailing NULs
        return [None, str.__str__(scalar) if isinstance(scalar, str) else bytes(memoryview(scalar))]
    if scalar.dtype.hasobject:
        raise Unsendable("it is a structured numpy scalar with Python objects in its fields")
    return [describe_dtype(scalar.dtype), scalar.tobytes()]


def _decode_scalar(described: Any, data: Any) -> Any:
    if described is None:
        return np.str_(data) if type(data) is str else np.bytes_(data)
    dtype = decode_raw_dtype(described)
    if len(data) != dtype.itemsize:
        raise ValueError(f"{len(data)} bytes do not make a {dtype}")
    return np.ndarray((), dtype, bytearray(data))[()]


def _flatten_buffer(data: Any) -> Parts:
    if type(data) is str:
        data = data.encode("utf-8", "surrogatepass")
    if len(data) < LARGE:
        return (), {CONTENT: bytes(data)}
    return (), {CONTENT: Dense(view_array(np.frombuffer(data, np.uint8)), borrowed=True)}


def _unflatten_buffer(cls: type, children: dict[str, Any]) -> Any:
    content = children[CONTENT]
    memory = content if type(content) is bytes else content_of(children).contiguous().numpy().data
    return str(memory, "utf-8", "surrogatepass") if cls is str else cls(memory)


ARRAY = tensor_leaf(
    50, _flatten_array, _unflatten_array, (object, list, bool, (list, NoneType)), types=(np.ndarray,), unread=(3,)
)
_DTYPES = tuple(cls for cls in vars(np.dtypes).values() if isinstance(cls, type) and issubclass(cls, np.dtype))

KINDS = (
    ARRAY,
    leaf(51, _SCALARS, (object, (bytes, str)), _encode_scalar, _decode_scalar),
    leaf(52, _DTYPES, (object,), lambda dtype: [describe_dtype(dtype)], _decode_dtype),
    Kind(53, _flatten_buffer, _unflatten_buffer, children=dict, types=(bytes,), opaque=True),
    Kind(54, _flatten_buffer, _unflatten_buffer, children=dict, types=(bytearray,), opaque=True),
    Kind(55, _flatten_buffer, _unflatten_buffer, children=dict, types=(str,), opaque=True),
)
