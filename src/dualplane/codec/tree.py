"""A value as a list of leaves and the structure around them, for work that goes leaf by leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from dualplane.codec.errors import Unsendable, as_unsendable, raise_encode_error
from dualplane.codec.kinds import kind_of
from dualplane.codec.kinds.containers import DICT_LIKE
from dualplane.codec.kinds.kind import Kind, NoneType
from dualplane.codec.names import name_of
from dualplane.codec.paths import step
from dualplane.codec.skeleton import pack
from dualplane.codec.writer import descend, fingerprint

_USUAL_LEAVES = frozenset({Tensor, int, float, bool, str, NoneType})
_ONLY_STR = frozenset({str})
_LEAF_KEY = pack(None)


class _Branch(NamedTuple):
    """A container, less its leaves."""

    kind: Kind
    cls: type
    fields: Sequence[Any]
    own_keys: list[Any] | None  # in the container's order
    keys: Sequence[Any]  # in canonical order, or the positions
    branches: list[_Branch | None] | None  # for each key, None for a leaf; or None if all are leaves


@dataclass(slots=True, eq=False)
class Tree:
    """A flattened value. Ranks with the same `key` have the same structure, and their `leaves` in the same order."""

    leaves: list[Any]
    key: bytes
    _root: _Branch | None

    def rebuild(self, new_leaves: Sequence[Any]) -> Any:
        """The same structure, with the same types and this rank's dict order, around other leaves."""
        if len(new_leaves) != len(self.leaves):
            raise ValueError(f"the structure has {len(self.leaves)} leaves, got {len(new_leaves)}")
        return new_leaves[0] if self._root is None else _rebuild(self._root, iter(new_leaves))

    def paths(self, root: str = "value") -> list[str]:
        """The path of each leaf, such as `value['a'][0]`."""
        return [path for path, branch in _places(self._root, root) if branch is None]

    def containers(self) -> list[tuple[str, str]]:
        """The path and the type of each container, which tell apart structures whose leaves have equal paths."""
        names: dict[str, str] = {}
        for path, branch in _places(self._root, "value"):
            if branch is not None:
                names.setdefault(path, branch.cls.__qualname__)
        return list(names.items())


def flatten(value: Any, is_leaf: Callable[[Any], bool] | None = None) -> Tree:
    """Take `value` apart. Dicts go by key, whatever their order. Raises EncodeError for a cycle or too deep a value.

    A container for which `is_leaf` is true is left whole.
    """
    if type(value) in _USUAL_LEAVES:
        return Tree([value], _LEAF_KEY, None)
    leaves: list[Any] = []
    structure: list[Any] = []
    try:
        root = _flatten(value, leaves, structure, set(), is_leaf)
    except Exception as error:
        raise_encode_error(error)
    return Tree(leaves, _LEAF_KEY if root is None else pack(structure), root)


def _flatten(
    value: Any, leaves: list[Any], structure: list[Any], ancestors: set[int], is_leaf: Callable[[Any], bool] | None
) -> _Branch | None:
    """Append the leaves of `value`, and a few words of `structure` for each container and leaf."""
    cls = type(value)
    kind = kind_of(cls)
    if kind is None or not kind.is_container or (is_leaf and is_leaf(value)):
        leaves.append(value)
        return None
    descend(ancestors, value)
    fields, children = kind.flatten(value)
    keys: Sequence[Any]
    if isinstance(children, dict):
        own_keys = list(children)
        keys, comparable = _canonical(own_keys)
        values = list(map(children.__getitem__, keys))
    else:
        values = children or []
        own_keys = None
        keys = range(len(values))
        comparable = len(values)
    if not (kind in DICT_LIKE and len(values) == 1):  # An OrderedDict on one rank matches a dict on another.
        structure += kind.tag, kind.accepts and name_of(cls), kind.structural and fingerprint(fields), comparable
    branches: list[_Branch | None] | None = None
    if _USUAL_LEAVES.issuperset(map(type, values)):
        leaves += values
        structure += [None] * len(values)
    else:
        branches = []
        for key, child in zip(keys, values, strict=True):
            try:
                branches.append(_flatten(child, leaves, structure, ancestors, is_leaf))
            except Exception as error:
                problem = as_unsendable(error)
                problem.steps.append(step(kind, key))
                raise problem from problem.__cause__
            if branches[-1] is None:
                structure.append(None)
    ancestors.remove(id(value))
    return _Branch(kind, cls, fields, own_keys, keys, branches)


def _canonical(keys: list[Any]) -> tuple[list[Any], Any]:
    """The keys in an order that all ranks share, and something to compare them by."""
    if _ONLY_STR.issuperset(map(type, keys)):
        ordered = sorted(keys)
        return ordered, ordered
    by_fingerprint = {fingerprint(key): key for key in keys}
    if len(by_fingerprint) != len(keys):
        raise Unsendable("ranks cannot pair up keys that differ only by identity", "Key it by name.")
    fingerprints = sorted(by_fingerprint)
    return [by_fingerprint[each] for each in fingerprints], fingerprints


def _rebuild(branch: _Branch, leaves: Iterator[Any]) -> Any:
    kind, cls, fields, own_keys, keys, branches = branch
    values: Any = leaves
    if branches is not None:
        values = [next(leaves) if child is None else _rebuild(child, leaves) for child in branches]
    # Each zip stops at the last key, before it takes another leaf.
    if own_keys is None:
        return kind.unflatten(cls, [value for _, value in zip(keys, values, strict=False)], *fields)
    children = dict.fromkeys(own_keys)
    children.update(zip(keys, values, strict=False))
    return kind.unflatten(cls, children, *fields)


def _places(branch: _Branch | None, path: str) -> Iterator[tuple[str, _Branch | None]]:
    yield path, branch
    if branch is not None:
        for key, child in zip(branch.keys, branch.branches or [None] * len(branch.keys), strict=True):
            yield from _places(child, path + step(branch.kind, key))
