"""From a value to the tree of items and the tensors that stand for it."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from dualplane import _torch
from dualplane.codec.errors import Unsendable, as_unsendable
from dualplane.codec.kinds import kind_of
from dualplane.codec.kinds.custom import PICKLED, REGISTERED
from dualplane.codec.kinds.kind import Dense, Kind, NoneType, Parts
from dualplane.codec.kinds.tensors import materialize, require_own_data
from dualplane.codec.names import name_of
from dualplane.codec.paths import step, type_name
from dualplane.codec.pool import FEW_TENSORS, POOLABLE, PoolWriter, can_pool
from dualplane.codec.skeleton import LONE_TENSOR, MAX_DEPTH, PLAIN, PLAIN_LEVELS, TENSOR, is_plain, pack, pack_skeleton
from dualplane.codec.specs import Placement, Spec, row_key, spec_and_row
from dualplane.memory.strides import lacks_memory
from dualplane.system.collector import uncollected

_SCALARS = frozenset({NoneType, bool, int, float, str, bytes})
_NO_DEVICE = Placement(torch.device("cpu"))


class Writer:
    """The encoder of one value. It collects the value's distinct tensors, and their specs."""

    def __init__(self, placement: Placement, allow_pickle: bool, pool: PoolWriter | None = None) -> None:
        self.tensors: list[Tensor] = []
        self.specs: list[Spec] = []
        self._format = 1
        self._pool = pool
        self._placement = placement
        self._allow_pickle = allow_pickle
        self._rows: dict[tuple[Any, ...], tuple[int, Spec, tuple[Any, ...]]] = {}  # number, spec, row of the table
        self._row_of_tensor: list[int] = []
        self._index: dict[Any, int] = {}  # of the first tensor at each address, and of later ones by `identity`
        self._ancestors: set[int] = set()
        self._shared: dict[int, tuple[Any, Any]] = {}  # node and object by id; holding the object keeps its id taken
        self._names: dict[type, str] = {}

    @uncollected
    def write(self, value: Any) -> bytes:
        """The skeleton of `value`. Raises Unsendable."""
        tree = pack(self._items((value,))[0])
        if self._pool:
            self._format = 2
            self._dense(self._pool.as_tensor(), borrowed=True)
        rows = [row for _, _, row in self._rows.values()]
        return pack_skeleton(pack((rows, self._row_of_tensor)), tree, self._format)

    def _items(self, values: Collection[Any], step_at: Callable[[int], str] | None = None) -> list[Any]:
        """The item for each value. `step_at(position)` names a value that fails."""
        items: list[Any] = []
        try:
            for value in values:
                cls = type(value)
                if cls in POOLABLE and len(self.tensors) >= FEW_TENSORS and (pooled := self._pooled(value)):
                    items.append(pooled)
                elif cls is Tensor and value.layout is torch.strided:
                    items.append(self._dense(value))
                elif cls in _SCALARS and is_plain((value,), 0):
                    items.append(value)
                elif cls is Dense:
                    items.append(self._dense(*value))
                else:
                    items.append(self._node(value))
        except Exception as error:
            problem = as_unsendable(error)
            if step_at is not None:
                problem.steps.append(step_at(len(items)))
            raise problem from problem.__cause__
        return items

    def _pooled(self, value: Any) -> tuple[int, str, int] | None:
        """One that has already been written in the ordinary way must stay the same object."""
        if self._pool is None or id(value) in self._shared:
            return None
        if type(value) is not Tensor:
            return self._pool.add(value)
        if self._placement.holds(value) or not can_pool(value) or value.data_ptr() in self._index:
            return None
        return self._pool.add(value)

    def _node(self, value: Any) -> Any:
        cls = type(value)
        address = id(value)
        if (cls is dict or cls is list) and is_plain((value,), min(PLAIN_LEVELS, MAX_DEPTH - len(self._ancestors))):
            return PLAIN, value
        if address in self._shared:
            return self._shared[address][0]
        descend(self._ancestors, value)
        kind, name, (fields, children) = self._flatten(value)
        if kind.format > self._format:
            self._format = kind.format
        keys = items = None
        if isinstance(children, dict):
            names = list(children)
            keys = names if is_plain(names, 0) else self._items(names, lambda _: "<key>")
            items = self._items(children.values(), lambda index: step(kind, names[index]))
        elif children is not None:
            items = self._items(children, lambda index: step(kind, index))
        fields = self._items(fields, lambda _: "<inside>") if fields else ()
        node = [kind.tag, name, fields, keys, items, None]
        if kind.shared:
            node[-1] = len(self._shared)
            self._shared[address] = node, value
        self._ancestors.remove(address)
        return node

    def _flatten(self, value: Any) -> tuple[Kind, str | None, Parts]:
        """Its kind, its class's name if that travels, and its parts. Pickle is the last resort."""
        cls = type(value)
        try:
            kind = kind_of(cls)
            if kind is None:
                raise Unsendable(f"it is of type {type_name(cls)}, which dualplane does not know")
            parts = kind.flatten(value)
            return kind, None if kind.accepts is None else self._name(kind, cls), parts
        except Unsendable as problem:
            if not self._allow_pickle or problem.remedy is not None:
                raise
        return PICKLED, None, PICKLED.flatten(value)

    def _name(self, kind: Kind, cls: type) -> str:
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
        index = fresh = len(self.tensors)
        if spec.nbytes and not borrowed:
            index = self._index.setdefault(tensor.data_ptr(), fresh)
            if index != fresh and identity(tensor) != identity(self.tensors[index]):
                index = self._index.setdefault(identity(tensor), fresh)
        if index == fresh:
            self.tensors.append(tensor)
            self.specs.append(spec)
            self._row_of_tensor.append(number)
        return TENSOR, index


def split_lone_tensor(tensor: Tensor, placement: Placement) -> tuple[bytes, list[Tensor], list[Spec]] | None:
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


class _Fingerprinter(Writer):
    """A writer whose bytes are only compared, so nobody has to find their classes."""

    def fingerprint(self, value: Any) -> bytes:
        return pack(self._items((value,))[0])

    def _name(self, kind: Kind, cls: type) -> str:
        return name_of(cls)

    def _dense(self, tensor: Tensor, borrowed: bool = False) -> tuple[int, int]:
        raise Unsendable("ranks cannot pair up keys that hold tensors or are very long", "Key it by name.")


def fingerprint(value: Any) -> bytes:
    """Bytes that are equal for equal keys in any process: those of the key's item. Raises Unsendable."""
    if is_plain((value,), 0):
        return pack(value)
    return _Fingerprinter(_NO_DEVICE, allow_pickle=False).fingerprint(value)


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
