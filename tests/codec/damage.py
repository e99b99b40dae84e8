"""Makes bad skeletons, and feeds them to everything that reads one. The suite and the fuzzer share it."""

import contextlib
import copy
import math
import re

import msgpack
import numpy as np
import torch

from dualplane import DecodeError, EncodeError, MismatchError
from dualplane.codec.items import parse
from dualplane.codec.plain import portable_unpack_plain, unpack_plain
from dualplane.codec.skeleton import REFERENCE, SHARED, pack, pack_skeleton, read_header, unpack
from dualplane.codec.specs import DTYPE_NAMES, MEMORY_FORMATS
from tests.codec.roundtrip import CODEC, carry, picture, portable, send
from tests.codec.samples import SAMPLES, Frozen, Pair, Rollout, Slotted


def taken_apart(value, version=1):
    """The table, the tree and the received tensors of `value` in that format, as data to tamper with."""
    skeleton, tensors, specs = CODEC.split_canonical(value) if version == 1 else CODEC.split((value,))
    rows = [[DTYPE_NAMES[s.dtype], s.on_device, MEMORY_FORMATS.index(s.memory_format), *s.shape] for s in specs]
    table = [rows, list(range(len(rows)))]
    if version == 1:
        return table, unpack(pack(parse(skeleton)[1])), carry(tensors, specs)
    header = read_header(skeleton)
    return table + unpack(pack(header.heads)), unpack(skeleton[header.tree_start :]), carry(tensors, specs)


def skeleton_of(table, tree, version=1):
    """A skeleton with a right checksum, so that the damage gets past it."""
    return pack_skeleton(pack(table), pack(tree), version)


def doubled(levels, tag=11):
    """The tree, in format 2, of `v = (v, v)` that many times over."""
    tree = [tag, None]
    for serial in range(1000, 1000 + levels):
        tree = [tag, None, [SHARED, serial, tree], [REFERENCE, serial]]
    return tree


def places(holder):
    """Each `(list or dict, key)` below `holder`."""
    for key in list(holder) if type(holder) is dict else range(len(holder)):
        yield holder, key
        if type(holder[key]) in (list, dict):
            yield from places(holder[key])


_ROW = {"text": "long " * 20, "box": (1, [2.5])}
VALUES = [
    *SAMPLES.values(),
    [_ROW, _ROW, Rollout(_ROW["text"], _ROW["box"]), {Frozen(1): Pair(1, 2), (1, (2,)): Slotted(3)}],
    [np.arange(index % 3) for index in range(20)],
]
PARTS = {version: [taken_apart(value, version) for value in VALUES] for version in (1, 2)}
OUTS = {1: [send(value) for value in VALUES], 2: [send((value,)) for value in VALUES]}
_NODES = {
    version: [holder[key] for _, tree, _ in parts for holder, key in places([tree]) if type(holder[key]) is list]
    for version, parts in PARTS.items()
}
_NASTY = [
    *(None, True, -1, 0, 1, 2, 625, 2**31, 2**40, 2**63 - 1, -(2**63), math.nan, "", b"", [], {}, [[]]),
    *("|O", "|T", "<U0", "|V999999999", "os:system", "builtins:type", "antigravity:x", "numpy:f2py.x", "torch:onnx"),
    *([1, [2**40]], [1, [0, 2**40]], [1, [2] * 60], [0, 0], [0, 2**40], [24, None, [0, 2**40, 1], None, None, None]),
    *([24, None, 0, 2**40, 1], [10, None, 2**40], [2, "<f8 2", 0], [3, 0], [4, 0, [3, 0]], [5, 0], [5, -1, 1]),
]


def decode_mutant(choose):
    """Change a few parts of a good message and decode it. `choose(n)` picks a number below n."""
    version = 2 if choose(4) else 1
    number = choose(len(VALUES))
    table, tree, tensors = copy.deepcopy(PARTS[version][number])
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
            pool = _NODES[version] if how == 3 else _NASTY
            holder[key] = copy.deepcopy(pool[choose(len(pool))])
    decode(skeleton_of(*in_table, *in_tree, version), tensors, OUTS[version][number])


def decode_garbled(choose):
    """The same, with changes to the bytes of a tree."""
    number = choose(len(VALUES)) if choose(2) else -1 - choose(2)
    table, tree, tensors = PARTS[2][number]
    decode(pack_skeleton(pack(table), garble(pack(tree), choose)), tensors, OUTS[2][number])


def garble(data, choose):
    data = bytearray(data)
    for _ in range(1 + choose(3)):
        start = choose(len(data) + 1)
        copied = choose(len(data) + 1)
        first_byte = bytes([(choose(16), 0x90 + choose(16), 0xC0 + choose(32), choose(256))[choose(4)]])
        data[start : start + choose(3)] = first_byte if choose(4) else data[copied : copied + choose(20)]
    return bytes(data)


def decode_garbled_plain(choose):
    """The extension and msgpack read a bare skeleton alike, or both refuse it."""
    data = garble(pack({"a": [-1, -200, 2**40, 0.5, None], 7: {b"k": "é" * 20, "d": [[True] * 17]}}), choose)
    found = []
    for read in (unpack_plain, portable_unpack_plain):
        with _refused():
            found.append(picture(read(data)))
    assert not found or found[0] == found[1]


def decode(skeleton, tensors=(), out=None):
    """Any error but the documented ones escapes, and so does a sparse tensor that is unsafe to use.

    What both the extension and Python can read must be the same value.
    """
    with _refused():
        CODEC.outline(skeleton)
    with _refused(), contextlib.suppress(MismatchError):
        CODEC.match(skeleton, out)
    with _refused():
        specs = CODEC.specs(skeleton)
        if all(spec.nbytes < 1 << 16 for spec in specs):
            tensors = [_fitting(spec, tensors, index) for index, spec in enumerate(specs)]
            value = CODEC.join(skeleton, tensors)
            _use(value[0] if type(value) is tuple and value else value)
            with portable(), contextlib.suppress(EncodeError):
                assert CODEC.split(CODEC.join(skeleton, tensors))[0] == CODEC.split(value)[0]


def _use(value):
    if type(value) is torch.Tensor and value.layout is not torch.strided and math.prod(value.shape) < 1 << 16:
        with contextlib.suppress(NotImplementedError):  # for dtypes with no sparse kernels
            value.to_dense()


@contextlib.contextmanager
def _refused():
    try:
        yield
    except DecodeError as error:
        if re.search(r"\bMemoryError|allocate", str(error)):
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
    for version in (1, 2):
        decode(pack_skeleton(msgpack.packb([[["int64", False, 0, 2]], [0], [12, None, ["a"]]]), data, version))
