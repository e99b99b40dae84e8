"""From a tree of items and its tensors back to the value. Nothing in the tree is taken on trust."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dualplane.codec.errors import PathError, raise_damaged
from dualplane.codec.kinds import BY_TAG
from dualplane.codec.kinds.custom import PICKLED, PYTREE, REGISTERED
from dualplane.codec.kinds.kind import Kind
from dualplane.codec.paths import step
from dualplane.codec.pool import PoolReader
from dualplane.codec.skeleton import MAX_DEPTH, PLAIN, POOLED, TENSOR
from dualplane.errors import DecodeError, raise_if_interruption


class Reader:
    """The decoder of one value."""

    def __init__(self, tensors: Sequence[Tensor], allow_pickle: bool) -> None:
        self._tensors = tensors
        self._allow_pickle = allow_pickle
        self._shared: dict[int, Any] = {}
        self._classes: dict[tuple[int, str], type] = {}

    def read(self, item: Any) -> Any:
        """The value that `item` stands for. Raises DecodeError."""
        try:
            return self._values([item], 0)[0]
        except PathError as problem:  # The node is well-formed, but this process cannot make what it stands for.
            raise DecodeError(f"{problem.path('value')} cannot be rebuilt: {problem}") from problem.__cause__
        except Exception as error:
            raise_damaged(error)

    @functools.cached_property
    def _pool(self) -> PoolReader:
        return PoolReader(self._tensors[-1])

    def _values(self, items: list[Any], depth: int, kind: Kind | None = None, keys: Any = None) -> list[Any]:
        """The value of each item. Children come with their parent's `kind` and `keys`, which name one that fails."""
        values: list[Any] = []
        tensors = self._tensors
        try:
            for item in items:
                if type(item) is not list:
                    values.append(item)
                elif item[0] == TENSOR:
                    values.append(tensors[item[1]])
                elif item[0] == PLAIN:
                    values.append(item[1])
                elif item[0] == POOLED:
                    values.append(self._pool.take(item[1], item[2]))
                else:
                    values.append(self._node(item, depth + 1))
        except PathError as problem:
            if kind is not None:
                problem.steps.append(step(kind, len(values) if keys is None else keys[len(values)]))
            raise
        return values

    def _node(self, node: list[Any], depth: int) -> Any:
        kind, name, fields, keys, items, serial = unpack_node(node, depth)
        if serial in self._shared:
            return self._shared[serial]
        if kind is PICKLED and not self._allow_pickle:
            raise PathError("it was pickled. Open this side with allow_pickle=True too, if you trust the sender.")
        cls = self._class(kind, name)
        if fields:
            fields = self._values(fields, depth)
            for field, expected in zip(fields, kind.fields, strict=True):
                allowed = expected if type(expected) is tuple else (expected,)
                if expected is not object and type(field) not in allowed:
                    raise ValueError(f"a field of node {kind.tag} is a {type(field).__name__}")
        children: Any = None
        if keys is not None:
            keys = self._values(keys, depth) if list in map(type, keys) else keys
            children = dict(zip(keys, self._values(items, depth, kind, keys), strict=True))
            if len(children) != len(keys):
                raise PathError("keys that differed on the sender are equal here.")
        elif items is not None:
            children = self._values(items, depth, kind)
        try:
            value = kind.unflatten(cls, children, *fields)
        except Exception as error:
            raise_if_interruption(error)
            what = "unpickling it" if cls is None else f"making a {cls.__qualname__}"
            raise PathError(f"{what} raised {type(error).__name__}: {error!s:.300}") from error
        if kind.shared and serial is not None:
            self._shared[serial] = value
        return value

    def _class(self, kind: Kind, name: str) -> type | None:
        if kind.accepts is None:
            return kind.types[0] if kind.types else None
        cls = self._classes.get((kind.tag, name))
        if cls is None:
            cls = kind.find(name)
            if cls is None:
                raise PathError(_missing_class(kind, name))
            if not kind.accepts(cls):
                raise PathError(f"{name.replace(':', '.')} is another kind of class here than on the sender.")
            self._classes[kind.tag, name] = cls
        return cls


def _missing_class(kind: Kind, name: str) -> str:
    module, _, qualified = name[:300].partition(":")
    if kind is REGISTERED:
        return f"{module}.{qualified} is not registered here. Call dp.register_type for it in every process."
    if kind is PYTREE:
        return f"{module}.{qualified} is not registered with torch's pytree here. Register it in every process."
    return f"there is no class {qualified} in a loaded module {module}. Decoding imports nothing: import it first."


def unpack_node(node: list[Any], depth: int) -> tuple[Kind, Any, list[Any], Any, Any, Any]:
    """The kind, class name, fields, keys, children and serial of a node, once they are seen to fit each other."""
    tag, name, fields, keys, children, serial = node
    kind = BY_TAG.get(tag)
    if kind is None:
        raise ValueError(f"it holds a kind of value ({tag!r:.20}) that this release of dualplane does not know")
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    if not (
        (type(fields) is list and len(fields) == len(kind.fields))
        and (type(children) is list if kind.children else children is None)
        and (type(keys) is list and len(keys) == len(children) if kind.children is dict else keys is None)
    ):
        raise ValueError(f"node {tag} is malformed")
    return kind, name, fields, keys, children, serial
