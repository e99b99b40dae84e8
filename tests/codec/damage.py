"""Makes bad skeletons, and feeds them to everything that reads one. The suite and the fuzzer share it."""

import contextlib
import copy
import math
import re

import msgpack
import torch

from dualplane import DecodeError, MismatchError
from dualplane.codec.skeleton import MAGIC, pack, pack_skeleton, unpack, unpack_skeleton
from dualplane.codec.specs import DTYPE_NAMES, MEMORY_FORMATS
from tests.codec.roundtrip import CODEC, carry, send
from tests.codec.samples import SAMPLES


def taken_apart(value):
    """The table, the tree and the received tensors of `value`, as data to tamper with."""
    skeleton, tensors, specs = CODEC.split(value)
    rows = [[DTYPE_NAMES[s.dtype], s.on_device, MEMORY_FORMATS.index(s.memory_format), *s.shape] for s in specs]
    tree = unpack(unpack_skeleton(skeleton)[1]) if skeleton[:1] == MAGIC else [1, value]
    return [rows, list(range(len(rows)))], copy.deepcopy(tree), carry(tensors, specs)


def skeleton_of(table, tree):
    """A skeleton with a right checksum, so that the damage gets past it."""
    return pack_skeleton(pack(table), pack(tree))


def places(holder):
    """Each `(list or dict, key)` below `holder`."""
    for key in list(holder) if type(holder) is dict else range(len(holder)):
        yield holder, key
        if type(holder[key]) in (list, dict):
            yield from places(holder[key])


_PARTS = [taken_apart(value) for value in SAMPLES.values()]
_OUTS = [send(value) for value in SAMPLES.values()]
_NODES = [holder[key] for _, tree, _ in _PARTS for holder, key in places([tree]) if type(holder[key]) is list]
_NASTY = [
    *(None, True, -1, 0, 1, 2, 625, 2**31, 2**40, 2**63 - 1, -(2**63), math.nan, "", b"", [], {}, [[]]),
    *("|O", "|T", "<U0", "|V999999999", "os:system", "builtins:type", "antigravity:x", "numpy:f2py.x", "torch:onnx"),
    *([1, [2**40]], [1, [0, 2**40]], [1, [2] * 60], [0, 0], [0, 2**40], [24, None, [0, 2**40, 1], None, None, None]),
]


def decode_mutant(choose):
    """Change a few parts of a good message and decode it. `choose(n)` picks a number below n."""
    number = choose(len(_PARTS))
    table, tree, tensors = copy.deepcopy(_PARTS[number])
    in_tree, in_table = [tree], [table]
    for _ in range(1 + choose(3)):
        spots = list(places(in_tree if choose(4) else in_table))
        holder, key = spots[choose(len(spots))]
        how = choose(5)
        if how == 0 and len(holder) > 1:
            del holder[key]
        elif how == 1:
            holder[key] = choose(100)
        elif how == 2 and tensors and tensors[index := choose(len(tensors))].numel():
            tensors[index].flatten().view(torch.uint8)[choose(8) % tensors[index].nbytes] = choose(256)
        else:
            pool = _NODES if how == 3 else _NASTY
            holder[key] = copy.deepcopy(pool[choose(len(pool))])
    decode(skeleton_of(*in_table, *in_tree), tensors, _OUTS[number])


def decode(skeleton, tensors=(), out=None):
    """Any error but the documented ones escapes, and so does a sparse tensor that is unsafe to use."""
    with _refused():
        CODEC.outline(skeleton)
    with _refused(), contextlib.suppress(MismatchError):
        CODEC.match(skeleton, out)
    with _refused():
        specs = CODEC.specs(skeleton)
        if all(spec.nbytes < 1 << 16 for spec in specs):
            value = CODEC.join(skeleton, [_fitting(spec, tensors, index) for index, spec in enumerate(specs)])
            if type(value) is torch.Tensor and value.layout is not torch.strided and math.prod(value.shape) < 1 << 16:
                with contextlib.suppress(NotImplementedError):  # for dtypes with no sparse kernels
                    value.to_dense()


@contextlib.contextmanager
def _refused():
    try:
        yield
    except DecodeError as error:
        if re.search("MemoryError|allocate", str(error)):
            raise


def _fitting(spec, tensors, index):
    if index < len(tensors) and (tensors[index].dtype, tensors[index].shape) == spec[:2]:
        return tensors[index]
    tensor = torch.empty(spec.shape, dtype=spec.dtype)
    tensor.untyped_storage().fill_(0)
    return tensor


def decode_bytes(data):
    """Decode arbitrary bytes as a skeleton, and as the table and the tree of one with a right checksum."""
    decode(data)
    decode(pack_skeleton(data, msgpack.packb([0, 0])))
    decode(pack_skeleton(msgpack.packb([[["int64", False, 0, 2]], [0]]), data))
