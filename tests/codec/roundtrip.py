"""A stand-in for the planes, and a comparison that is stricter than `==`."""

import collections
import contextlib
import datetime as dt
import decimal
import enum
import random
import struct
from unittest import mock

import numpy as np
import torch

from dualplane.codec import Codec, Placement, plain, reader, writer

CPU = Placement(torch.device("cpu"))
CODEC = Codec(CPU)
PICKLING = Codec(CPU, allow_pickle=True)


class DoublesOnDevice(Placement):
    """Pretends that float64 tensors, and the ones that it made itself, are on a device."""

    def __init__(self):
        super().__init__(torch.device("cpu"))

    def holds(self, tensor):
        return tensor.dtype is torch.float64 or hasattr(tensor, "on_device")

    def empty(self, *args):
        tensor = super().empty(*args)
        tensor.on_device = True
        return tensor


@contextlib.contextmanager
def portable():
    """The codec as it is where no compiler was found."""
    bare = {"pack_plain": plain.portable_pack_plain, "unpack_plain": plain.portable_unpack_plain}
    with (
        mock.patch.object(writer, "write_tree", None),
        mock.patch.object(reader, "read_tree", None),
        mock.patch.multiple("dualplane.codec.codec", **bare),
    ):
        yield


@contextlib.contextmanager
def native():
    """The codec with no walk in Python, which would hide a failure of the extension."""
    with mock.patch.object(writer, "_Walk", None), mock.patch.object(reader, "parse", None):
        yield


def bits(tensor):
    """The bytes of a dense tensor's elements, in row-major order."""
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    start, storage = tensor.storage_offset() * tensor.itemsize, tensor.untyped_storage()
    return torch.empty(0, dtype=torch.uint8).set_(storage)[start : start + tensor.nbytes].numpy().tobytes()


def carry(tensors, specs, targets=None):
    """What a plane does: each tensor's elements land in its target, or in a fresh tensor."""
    received = []
    for tensor, spec, target in zip(tensors, specs, targets or [None] * len(specs), strict=True):
        assert (tensor.dtype, tensor.shape, tensor.nbytes) == (spec.dtype, spec.shape, spec.nbytes)
        if target is None:
            target = torch.empty(spec.shape, dtype=spec.dtype, memory_format=spec.memory_format)
        source = tensor.detach().resolve_conj().resolve_neg()
        if spec.dtype.itemsize == 1:  # torch cannot copy most of its narrow dtypes
            target.view(torch.uint8).copy_(source.view(torch.uint8))
        else:
            target.copy_(source)
        received.append(target)
    return received


def send(value, codec=CODEC, *, receiver=None):
    skeleton, tensors, specs = codec.split(value)
    receiver = receiver or codec
    assert receiver.specs(skeleton) == specs
    return receiver.join(skeleton, carry(tensors, specs))


def send_into(value, out, codec=CODEC, *, receiver=None):
    skeleton, tensors, specs = codec.split(value)
    receiver = receiver or codec
    targets = receiver.match(skeleton, out)
    return receiver.join(skeleton, carry(tensors, specs, targets.tensors), targets)


def assert_walks_agree(value, look=lambda value: picture(value)):
    """The extension and Python write the same bytes, and each reads them back to the value."""
    for split in (CODEC.split, CODEC.split_canonical):
        skeletons = []
        for walks in (native, portable):
            with walks():
                skeleton, tensors, specs = split(value)
                assert look(CODEC.join(skeleton, carry(tensors, specs))) == look(value)
            skeletons.append(skeleton)
        assert skeletons[0] == skeletons[1]


def picture(value):
    """Plain data that is equal for two values only if they agree in every type, bit and order."""
    return type(value), _content(value), _attributes(value)


def _content(value):
    if isinstance(value, BaseException):
        return picture(value.args), str(value), [getattr(value, name, None) for name in ("name", "path", "errno")]
    if hasattr(value, "__tensor_flatten__"):
        return value.dtype, value.shape, value.requires_grad
    if isinstance(value, torch.Tensor):
        if value.layout is torch.strided:
            return value.dtype, value.shape, bits(value)
        if value.layout is torch.sparse_coo:
            return value.shape, value.is_coalesced(), picture([value._indices(), value._values().detach()])
        by_row = value.layout in (torch.sparse_csr, torch.sparse_bsr)
        indices = [value.crow_indices(), value.col_indices()] if by_row else [value.ccol_indices(), value.row_indices()]
        return value.layout, value.shape, picture([*indices, value.values()])
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
        if value.dtype.hasobject:
            return value.dtype, value.shape, picture(value.tolist())
        names = value.dtype.names
        data = [picture(np.asarray(value)[name]) for name in names] if names else value.tobytes()
        return picture(value.dtype), value.shape, data
    if isinstance(value, np.dtype):
        return value, repr(value), value.char
    if isinstance(value, enum.Enum):
        return value
    if isinstance(value, float | complex):
        return struct.pack("dd", value.real, value.imag)
    if isinstance(value, dict):
        return [(picture(k), picture(v)) for k, v in value.items()], getattr(value, "default_factory", None)
    if isinstance(value, list | tuple | collections.deque):
        return list(map(picture, value)), getattr(value, "maxlen", None)
    if isinstance(value, set | frozenset):
        return collections.Counter(_frozen(picture(member)) for member in value)
    if isinstance(value, slice):
        return picture((value.start, value.stop, value.step))
    if isinstance(value, range | decimal.Decimal | dt.datetime | dt.tzinfo):
        return repr(value)
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, torch.Generator):
        return value.device, bits(value.get_state())
    if isinstance(value, np.random.RandomState):
        return picture(value.get_state(legacy=False))
    if isinstance(value, np.random.Generator):
        return picture(value.bit_generator)
    if isinstance(value, np.random.BitGenerator):
        return picture([value.state, value.seed_seq])
    if isinstance(value, np.random.SeedSequence):
        return value.state
    return None if _is_record(value) else value


def _frozen(data):
    if isinstance(data, collections.Counter):
        return frozenset(data.items())
    return tuple(map(_frozen, data)) if isinstance(data, list | tuple) else data


def _is_record(value):
    library = type(value).__module__.partition(".")[0] in ("builtins", "pathlib", "uuid", "torch", "random", "numpy")
    return not (library or isinstance(value, enum.Enum)) and (hasattr(value, "__dict__") or hasattr(value, "__slots__"))


def _attributes(value):
    if not _is_record(value):
        return None
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()) if name != "__dict__"]
    found = {name: getattr(value, name) for name in slots if name != "__weakref__" and hasattr(value, name)}
    return sorted((name, picture(item)) for name, item in {**getattr(value, "__dict__", {}), **found}.items())
