"""From a value to the skeleton and the tensors that stand for it.

The Writer makes the *node* of one object: `(tag, name, *fields, *keys, *children)`, whose parts are still values. The
walk over those is _native/encoder.c, or else `_Walk`, which gives the same bytes and also finds an error's path.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dualplane import _torch
from dualplane.codec.errors import Unsendable, as_unsendable
from dualplane.codec.items import divide
from dualplane.codec.kinds import BY_TAG, kind_of
from dualplane.codec.kinds.arrays import ARRAY
from dualplane.codec.kinds.custom import PICKLED, REGISTERED, conversions
from dualplane.codec.kinds.kind import Dense, Kind, NoneType
from dualplane.codec.kinds.objects import SPECIAL_KEYS, is_only_dict
from dualplane.codec.kinds.sparse import SPARSE
from dualplane.codec.kinds.tensors import materialize, require_own_data
from dualplane.codec.names import name_of
from dualplane.codec.paths import step, type_name
from dualplane.codec.pool import Pooling, PoolWriter, can_pool
from dualplane.codec.skeleton import (
    LARGE,
    LONE_TENSOR,
    MAX_DEPTH,
    POOLED,
    RECORD,
    RECORD_KEYS,
    REFERENCE,
    SHARED,
    SHORT_TEXT,
    SHORT_TUPLE,
    TENSOR,
    Head,
    is_plain,
    pack,
    pack_skeleton,
)
from dualplane.codec.specs import Placement, Spec, row_key, spec_and_row
from dualplane.errors import raise_if_interruption
from dualplane.memory.strides import lacks_memory
from dualplane.system.collector import uncollected

try:
    from dualplane._native.encoder import write_tree
except ImportError:
    write_tree = None  # type: ignore[assignment]

Node = Sequence[Any]  # a list if its object keeps its identity in a canonical skeleton, and otherwise a tuple
Split = tuple[bytes, list[Tensor], list[Spec]]

_FIXED_SIZE = frozenset({NoneType, bool, float})
_ONLY_STR = frozenset({str})
_MOST_DICT_HEADS = 1024  # Where each dict has other keys, heads save nothing.


@uncollected
def write(value: Any, placement: Placement, allow_pickle: bool, pooling: Pooling, shares: bool) -> Split:
    """With `shares`, any object in several places is written once. Raises Unsendable."""
    if write_tree is not None and tuple not in conversions:
        writer = Writer(placement, allow_pickle, pooling)
        try:
            return writer.finish(write_tree(value, writer, shares, *writer.tables()))
        except Exception as error:
            raise_if_interruption(error)
    writer = Writer(placement, allow_pickle, pooling)
    return writer.finish(pack(_Walk(writer, shares).items([value])[0]))


class Encoder(NamedTuple):
    """The way to make the nodes of one class's instances."""

    encode: Callable[[Writer, Any], Node]
    is_only_dict: bool = False  # so that the extension can take the children from there, with no call


class Writer:
    """The maker of one value's nodes. It collects their distinct tensors, and the table that describes them."""

    def __init__(self, placement: Placement, allow_pickle: bool, pooling: Pooling) -> None:
        self.encoders = _ENCODERS.copy()
        self.heads: list[Head] = []
        self.head_numbers: dict[tuple[Any, ...], int] = {}  # by `(class, *keys)`
        self._tensors: list[Tensor] = []
        self._specs: list[Spec] = []
        self._pooling = pooling
        self._pool = PoolWriter(pooling)
        self._placement = placement
        self._allow_pickle = allow_pickle
        self._rows: dict[tuple[Any, ...], tuple[int, Spec, tuple[Any, ...]]] = {}  # number, spec, row of the table
        self._row_of_tensor: list[int] = []
        self._index: dict[Any, int] = {}  # of the first tensor at each address, and of later ones by `identity`
        self._names: dict[type, str] = {}

    def tables(self) -> tuple[Any, ...]:
        """What the extension reads, and adds to as `_dense` would for one more CPU tensor of a known row."""
        tensor_type = None if Tensor in self._pooling.types else Tensor
        collected = self._rows, self._index, self._tensors, self._specs, self._row_of_tensor
        return self.encoders, self.head_numbers, tensor_type, torch.strided, *collected

    def finish(self, tree: bytes) -> Split:
        if self._pool:
            self._dense(self._pool.as_tensor(), borrowed=True)
        rows = [row for _, _, row in self._rows.values()]
        return pack_skeleton(pack((rows, self._row_of_tensor, *self.heads)), tree), self._tensors, self._specs

    def encoder(self, cls: type) -> Encoder:
        """Add the encoder of a class that `encoders` lacks."""
        kind = kind_of(cls)
        if kind is ARRAY:
            self.encoders[cls] = Encoder(Writer.array_node)
        else:
            is_direct = kind is not None and is_only_dict(kind, cls)
            self.encoders[cls] = Encoder(functools.partial(_node_of_kind, kind), is_direct)
        return self.encoders[cls]

    def head(self, class_and_keys: tuple[Any, ...]) -> int | None:
        """Add the head of a dict or a record that `head_numbers` lacks, and return its number, if it can have one."""
        cls, *keys = class_and_keys
        if len(self.heads) >= _MOST_DICT_HEADS if cls is dict else not SPECIAL_KEYS.isdisjoint(keys):
            return None
        kind: Any = kind_of(cls)
        self.heads.append(Head(kind.tag, self._name(kind, cls), tuple(keys)))
        self.head_numbers[class_and_keys] = len(self.heads) - 1
        return len(self.heads) - 1

    def tensor_node(self, tensor: Tensor) -> Node:
        if tensor.layout is not torch.strided:
            return self.node(SPARSE, tensor)
        if len(self._tensors) >= self._pooling.after and Tensor in self._pooling.types:
            # One that is tied to a tensor that has already been written must stay so.
            is_free = not self._placement.holds(tensor) and can_pool(tensor) and tensor.data_ptr() not in self._index
            if is_free and (node := self._pool.add_tensor(tensor)):
                return node
        return self._dense(tensor)

    def array_node(self, array: NDArray[Any]) -> Node:
        may_pool = len(self._tensors) >= self._pooling.after and np.ndarray in self._pooling.types
        return (may_pool and self._pool.add_array(array)) or self.node(ARRAY, array)

    def content_node(self, content: Dense) -> Node:
        return self._dense(*content)

    def node(self, kind: Kind | None, value: Any) -> Node:
        """The node of a value of that kind. Pickle is the last resort."""
        cls = type(value)
        try:
            if kind is None:
                raise Unsendable(f"it is of type {type_name(cls)}, which dualplane does not know")
            fields, children = kind.flatten(value)
        except Unsendable as problem:
            if not self._allow_pickle or problem.remedy is not None:
                raise
            kind = PICKLED
            fields, children = PICKLED.flatten(value)
        if type(children) is not dict:
            node = (kind.tag, self._name(kind, cls), *fields, *(children or ()))
        elif kind.has_head and not any(fields) and (head := self._head_of(cls, children)) is not None:
            node = (RECORD, head, *children.values())
        else:
            node = (kind.tag, self._name(kind, cls), *fields, *children, *children.values())
        return list(node) if kind.shared else node

    def _head_of(self, cls: type, children: dict[Any, Any]) -> int | None:
        if not (0 < len(children) <= RECORD_KEYS and _ONLY_STR.issuperset(map(type, children))):
            return None
        class_and_keys = (cls, *children)
        number = self.head_numbers.get(class_and_keys)
        return self.head(class_and_keys) if number is None else number

    def _name(self, kind: Kind, cls: type) -> str | None:
        if kind.accepts is None:
            return None
        if cls not in self._names:
            name = name_of(cls)
            if kind.find(name) is not cls:
                raise Unsendable(
                    f"other ranks could not find its class under the name {type_name(cls)}",
                    "Give each registered class a name of its own."
                    if kind is REGISTERED
                    else "Define the class at the top level of a module, under its own name, "
                    "or say how to send it with dp.register_type(cls, to_plain, from_plain). "
                    "allow_pickle=True would not help: pickle finds classes by name too.",
                )
            self._names[cls] = name
        return self._names[cls]

    def _dense(self, tensor: Tensor, borrowed: bool = False) -> tuple[int, int]:
        """The item for a strided tensor, which is collected unless one that it is tied to came before."""
        key = row_key(tensor, not borrowed and self._placement.holds(tensor))
        if key is None:
            require_own_data(tensor)
            raise Unsendable(
                f"it is on {tensor.device}, and this context's device is {self._placement.device}",
                "Move it with `tensor.to(ctx.device)` or `tensor.cpu()`.",
            )
        if lacks_memory(tensor):
            return self._dense(materialize(tensor), borrowed)
        entry = self._rows.get(key)
        if entry is None:
            entry = self._rows[key] = (len(self._rows), *spec_and_row(key))
        number, spec, _ = entry
        index = fresh = len(self._tensors)
        if spec.nbytes and not borrowed:
            index = self._index.setdefault(tensor.data_ptr(), fresh)
            if index != fresh and identity(tensor) != identity(self._tensors[index]):
                index = self._index.setdefault(identity(tensor), fresh)
        if index == fresh:
            self._tensors.append(tensor)
            self._specs.append(spec)
            self._row_of_tensor.append(number)
        return TENSOR, index


def _node_of_kind(kind: Kind | None, writer: Writer, value: Any) -> Node:
    return writer.node(kind, value)


_ENCODERS: dict[type, Encoder] = {Tensor: Encoder(Writer.tensor_node), Dense: Encoder(Writer.content_node)}


class _Walk:
    """One walk over a value, which turns the parts of each node into what msgpack can pack."""

    def __init__(self, writer: Writer, shares: bool) -> None:
        self._writer = writer
        self._shares = shares
        self._ancestors: set[int] = set()
        self._written: dict[int, tuple[list[Any], int, Any]] = {}  # by id: the place, and the object to keep its id
        self._serials: dict[int, int] = {}  # by id

    def items(self, node: Node, is_root: bool = True) -> list[Any]:
        items = list(node)
        too_long = SHORT_TEXT if self._shares else LARGE
        if is_plain(items, 0, too_long):
            return items
        for position, value in enumerate(items):
            if type(value) in _FIXED_SIZE or is_plain((value,), 0, too_long):
                continue
            try:
                items[position] = self._item(value, items, position)
            except Exception as error:
                problem = as_unsendable(error)
                problem.steps.append("" if is_root else self._step(node, position))
                raise problem from problem.__cause__
        return items

    def _item(self, value: Any, parent: list[Any], position: int) -> Any:
        if id(value) in self._written:
            return self._reference(id(value))
        cls = type(value)
        item = value
        keeps_identity = self._shares
        if not is_plain((value,), 0):
            node = (self._writer.encoders.get(cls) or self._writer.encoder(cls)).encode(self._writer, value)
            if node[0] not in (TENSOR, POOLED):
                descend(self._ancestors, value)
            item = self.items(node, is_root=False)
            self._ancestors.discard(id(value))
            is_short = cls is tuple and len(value) <= SHORT_TUPLE and is_plain(value, 0, SHORT_TEXT)
            keeps_identity = type(node) is list or (self._shares and not is_short and node[0] != TENSOR)
        if keeps_identity:
            self._written[id(value)] = parent, position, value
        return item

    def _reference(self, address: int) -> tuple[int, int]:
        if address not in self._serials:
            parent, position, _ = self._written[address]
            self._serials[address] = len(self._serials)
            parent[position] = SHARED, self._serials[address], parent[position]
        return REFERENCE, self._serials[address]

    def _step(self, node: Node, position: int) -> str:
        """The step of a path that leads to a part of a node."""
        tag, name, *parts = node
        if tag == RECORD:
            head = self._writer.heads[name]
            return step(BY_TAG[head.tag], head.keys[position - 2])
        kind = BY_TAG[tag]
        fields, keys, _ = divide(kind, parts)
        position -= 2 + len(fields)
        if position < 0:
            return "<inside>"
        if keys is None:
            return step(kind, position)
        return "<key>" if position < len(keys) else step(kind, keys[position - len(keys)])


def split_lone_tensor(tensor: Tensor, placement: Placement) -> Split | None:
    """`Codec.split` with no Writer, for the commonest value: one dense tensor. None for any other tensor."""
    is_ordinary = tensor.layout is torch.strided and not _torch.is_under_transform(tensor)
    key = row_key(tensor, placement.holds(tensor)) if is_ordinary else None
    if key is None or lacks_memory(tensor):
        return None
    skeleton, spec = _lone_skeleton(key)
    return skeleton, [tensor], [spec]


@functools.lru_cache(maxsize=1024)
def _lone_skeleton(key: tuple[Any, ...]) -> tuple[bytes, Spec]:
    spec, row = spec_and_row(key)
    return pack_skeleton(pack(([row], [0])), LONE_TENSOR), spec


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for two non-empty tensors if they are tied."""
    flags = tensor.is_conj(), tensor.is_neg(), tensor.is_cpu
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags


def descend(ancestors: set[int], value: Any) -> None:
    """Add `value` to the ids of the containers that a walk is inside, unless the walk would never end."""
    if id(value) in ancestors:
        raise Unsendable("it contains itself", "Break the cycle.")
    if len(ancestors) >= MAX_DEPTH:
        raise Unsendable(f"it is nested more than {MAX_DEPTH} levels deep", "Send a flatter value.")
    ancestors.add(id(value))
