"""Tensors of every dtype and layout that any rank can make for any other, and exact comparisons."""

import functools
import math
import random

import numpy as np
import torch
from torch import Tensor

INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FP8 = [dtype for name, dtype in sorted(vars(torch).items()) if name.startswith("float8_")]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, *FLOATS, *FP8, *COMPLEX]
LAYOUTS = ["contiguous", "transposed", "strided", "expanded", "channels_last", "conj", "neg", "offset"]
LAYOUTS += ["transposed conj", "strided neg"]
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


@functools.lru_cache(maxsize=4096)
def sample(dtype, shape, seed, layout="contiguous", small=False):
    """A contiguous CPU tensor whose values suit the layout. Floats add and multiply exactly, in any order."""
    if layout == "expanded" and shape:
        return raw(sample(dtype, shape[1:], seed, small=small)).expand(shape).contiguous().view(dtype)
    draw, count = random.Random(f"{shape}{seed}"), math.prod(shape)
    if dtype in INTEGERS and not small:
        data = bytearray(draw.randbytes(count * dtype.itemsize + 8))
        data[: dtype.itemsize * (seed % 3)] = bytes(dtype.itemsize * (seed % 3))
        return torch.frombuffer(data, dtype=dtype)[:count].clone().view(shape)
    if dtype.is_complex:
        pairs = sample(dtype.to_real(), (*shape, 2), seed)
        return torch.view_as_complex(pairs).clone()
    pool = [0, 0, 1, 2, 3] if not dtype.is_floating_point else [0, 1, -1, 0.5, 1.5, -2, 3]
    pool = [0.5, 1, 2, 4] if "e8m0" in str(dtype) else pool
    return torch.tensor(draw.choices(pool, k=count), dtype=torch.float32).to(dtype).view(shape)


def laid_out(values, layout, device):
    """A new tensor on `device` that equals `values`. Where the layout does not apply, it is contiguous."""
    dtype, (strides, _, sign) = values.dtype, layout.rpartition(" ")
    if sign == "conj" and dtype.is_complex:
        return laid_out(values.conj().resolve_conj(), strides, device).conj()
    if sign == "neg" and dtype in (*FLOATS, torch.complex64, torch.int32):
        # Part by part, since only some of torch's kernels flip the sign of a complex zero.
        negated = torch.view_as_complex(-torch.view_as_real(values)) if dtype.is_complex else -values
        return torch._neg_view(laid_out(negated, strides, device))
    bits = raw(values).to(device, copy=True)
    if layout == "offset":
        bits = bits.new_zeros(bits.numel() + 3)[1:-2].view(bits.shape).copy_(bits)
    elif layout == "transposed" and bits.dim() > 1:
        bits = bits.transpose(0, -1).contiguous().transpose(0, -1)
    elif layout == "strided":
        bits = bits.new_zeros((*bits.shape, 3))[..., 1].copy_(bits)
    elif layout == "expanded" and bits.dim():
        bits = bits[:1].clone().expand(bits.shape)
    elif layout == "channels_last" and bits.dim() in (4, 5):
        bits = bits.contiguous(memory_format=torch.channels_last if bits.dim() == 4 else torch.channels_last_3d)
    return bits.view(dtype)


def raw(tensor):
    """The same bits, in a dtype that every kernel knows."""
    return tensor.detach().resolve_conj().resolve_neg().view(_SAME_SIZE[tensor.itemsize])


def bits_of(tensor):
    return raw(tensor).cpu().numpy().tobytes()


def numbers_in(tensor):
    return tensor.detach().resolve_conj().resolve_neg().reshape(-1).tolist()


def parts_of(sparse):
    if sparse.is_sparse:
        return [sparse._indices(), sparse._values()]
    if sparse.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [sparse.crow_indices(), sparse.col_indices(), sparse.values()]
    return [sparse.ccol_indices(), sparse.row_indices(), sparse.values()]


def portrait(value):
    """Something that is equal for two values just if their types, devices and bits are."""
    if isinstance(value, Tensor):
        data = bits_of(value) if value.layout == torch.strided else portrait(parts_of(value))
        return type(value), value.dtype, tuple(value.shape), value.device, value.layout, data
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [(key, portrait(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [portrait(item) for item in value]
    return type(value), repr(value) if isinstance(value, float | complex) else value


def assert_same(actual, expected, path="value"):
    if isinstance(expected, dict | list | tuple) and type(actual) is type(expected) and len(actual) == len(expected):
        keys = list(expected) if isinstance(expected, dict) else range(len(expected))
        assert not isinstance(expected, dict) or list(actual) == keys, f"{path} has the keys {list(actual)}, not {keys}"
        for key in keys:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]")
    else:
        assert portrait(actual) == portrait(expected), f"{path} is {actual!r}, not {expected!r}"


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value] if value.layout == torch.strided else parts_of(value)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def assert_fresh(result, given):
    """Each tensor of `result` has a storage of its own size, no history, and no memory in common with `given`."""
    taken = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(given) if tensor.numel()}
    for tensor in tensors_in(result):
        assert tensor.untyped_storage().data_ptr() not in taken
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert tensor.grad_fn is None and not tensor.is_conj() and not tensor.is_neg()
