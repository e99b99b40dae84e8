"""A value as a list of leaves and the structure around them, for work that goes leaf by leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from xxhash import xxh3_128_digest

from dualplane.codec.errors import Unsendable, as_unsendable, raise_encode_error
from dualplane.codec.kinds import kind_of
from dualplane.codec.kinds.containers import DICT_LIKE
from dualplane.codec.kinds.kind import Dense, Kind, NoneType
from dualplane.codec.names import name_of
from dualplane.codec.paths import step, type_name
from dualplane.codec.skeleton import MAGIC, SHORT_TUPLE, is_plain, pack
from dualplane.codec.writer import descend

_USUAL_LEAVES = frozenset({Tensor, int, float, bool, str, NoneType})
_ONLY_STR = frozenset({str})
_LEAF_KEY = pack(None)
_MOST_REPEATED = 1 << 20  # words of structure, of which a leaf has one and a container four
_LONGEST_FINGERPRINT = 256


class _Branch(NamedTuple):
    """A container, less its leaves."""

    kind: Kind
    cls: type
    fields: Sequence[Any]
    own_keys: list[Any] | None  # in the container's order
    keys: Sequence[Any]  # in canonical order, or the positions
    branches: list[_Branch | None] | None  # for each key, None for a leaf; or None if all are leaves


class _TooManyRepeats(BaseException):
    """The end of a walk that would have to go through shared containers too often."""


@dataclass(slots=True, eq=False)
class Tree:
    """A flattened value. Ranks with the same `key` have the same structure, and their `leaves` in the same order."""

    leaves: list[Any]
    key: bytes
    _root: _Branch | None
    _shares: bool = False  # A container in several places has its leaves in the first alone.

    def rebuild(self, new_leaves: Sequence[Any]) -> Any:
        """The same structure, with the same types and this rank's dict order, around other leaves."""
        if len(new_leaves) != len(self.leaves):
            raise ValueError(f"the structure has {len(self.leaves)} leaves, got {len(new_leaves)}")
        if self._root is None:
            return new_leaves[0]
        return _rebuild(self._root, iter(new_leaves), {} if self._shares else None)

    def paths(self, root: str = "value") -> list[str]:
        """The path of each leaf, such as `value['a'][0]`."""
        return [path for path, branch in self._places(root) if branch is None]

    def containers(self) -> list[tuple[str, str]]:
        """The path and the type of each container, which tell apart structures whose leaves have equal paths."""
        names: dict[str, str] = {}
        for path, branch in self._places("value"):
            if branch is not None:
                names.setdefault(path, branch.cls.__qualname__)
        return list(names.items())

    def _places(self, root: str) -> list[tuple[str, _Branch | None]]:
        places = []
        seen = set()
        waiting = [(root, self._root)]
        while waiting:
            path, branch = waiting.pop()
            places.append((path, branch))
            if branch is not None and not (self._shares and id(branch) in seen):
                seen.add(id(branch))
                paths = [path + step(branch.kind, key) for key in branch.keys]
                waiting += reversed(list(zip(paths, branch.branches or [None] * len(paths), strict=True)))
        return places


def flatten(value: Any, is_leaf: Callable[[Any], bool] | None = None) -> Tree:
    """Take `value` apart. Dicts go by key, whatever their order. Raises EncodeError for a cycle or too deep a value.

    A container for which `is_leaf` is true is left whole. One that stands in several places has leaves in each, so that
    it matches equal ones that are apart. If that would come to about a million, each has its leaves once instead.
    """
    if type(value) in _USUAL_LEAVES:
        return Tree([value], _LEAF_KEY, None)
    try:
        try:
            return _Flattener(is_leaf, False).tree(value)
        except _TooManyRepeats:
            return _Flattener(is_leaf, True).tree(value)
    except Exception as error:
        raise_encode_error(error)


class _Flattener:
    """One walk over a value. It collects the leaves, and a few words of structure for each container and leaf."""

    def __init__(self, is_leaf: Callable[[Any], bool] | None, shares: bool) -> None:
        self._is_leaf = is_leaf
        self._shares = shares
        self._leaves: list[Any] = []
        self._structure: list[Any] = []
        self._ancestors: set[int] = set()
        self._flattened: dict[int, tuple[_Branch, slice, slice, Any]] = {}  # by id; the container keeps its id taken
        self._repeated = 0

    def tree(self, value: Any) -> Tree:
        root = self._visit(value)
        return Tree(self._leaves, _LEAF_KEY if root is None else pack(self._structure), root, self._shares)

    def _visit(self, value: Any) -> _Branch | None:
        cls = type(value)
        kind = kind_of(cls)
        leaves = self._leaves
        structure = self._structure
        if kind is None or not kind.is_container or (self._is_leaf and self._is_leaf(value)):
            leaves.append(value)
            structure.append(None)
            return None
        if id(value) in self._flattened:
            return self._repeat(*self._flattened[id(value)][:3])
        descend(self._ancestors, value)
        first_leaf = len(leaves)
        first_word = len(structure)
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
                    branches.append(self._visit(child))
                except Exception as error:
                    problem = as_unsendable(error)
                    problem.steps.append(step(kind, key))
                    raise problem from problem.__cause__
        self._ancestors.remove(id(value))
        branch = _Branch(kind, cls, fields, own_keys, keys, branches)
        if not (self._shares and cls is tuple and branches is None and len(values) <= SHORT_TUPLE):
            runs = slice(first_leaf, len(leaves)), slice(first_word, len(structure))
            self._flattened[id(value)] = branch, *runs, value
        return branch

    def _repeat(self, branch: _Branch, leaves: slice, words: slice) -> _Branch:
        """Go through a container again, or only say where it was."""
        if self._shares:
            self._structure.append([words.start, words.stop])
            return branch
        self._repeated += words.stop - words.start
        if self._repeated > _MOST_REPEATED:
            raise _TooManyRepeats
        self._leaves += self._leaves[leaves]
        self._structure += self._structure[words]
        return branch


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


def _rebuild(branch: _Branch, leaves: Iterator[Any], built: dict[int, Any] | None) -> Any:
    """`built` has the containers so far by the id of their branch, if they are shared."""
    if built is not None and id(branch) in built:
        return built[id(branch)]
    kind, cls, fields, own_keys, keys, branches = branch
    values: Any = leaves
    if branches is not None:
        values = [next(leaves) if child is None else _rebuild(child, leaves, built) for child in branches]
    # Each zip stops at the last key, before it takes another leaf.
    children: Any
    if own_keys is None:
        children = [value for _, value in zip(keys, values, strict=False)]
    else:
        children = dict.fromkeys(own_keys)
        children.update(zip(keys, values, strict=False))
    container = kind.unflatten(cls, children, *fields)
    if built is not None:
        built[id(branch)] = container
    return container


def fingerprint(value: Any) -> bytes:
    """Bytes that are equal for equal keys in any process, whichever of their parts are shared. Raises Unsendable."""
    return _fingerprint(value, {}, set())


def _fingerprint(value: Any, known: dict[int, tuple[bytes, Any]], ancestors: set[int]) -> bytes:
    if is_plain((value,), 0):
        return pack(value)
    if id(value) not in known:
        cls = type(value)
        if cls is Dense or cls is Tensor:
            raise Unsendable("ranks cannot pair up keys that hold tensors or are very long", "Key it by name.")
        if (kind := kind_of(cls)) is None:
            raise Unsendable(f"it is of type {type_name(cls)}, which dualplane does not know")
        descend(ancestors, value)
        fields, children = kind.flatten(value)
        parts = [*fields, *(children or ()), *(children.values() if type(children) is dict else ())]
        packed = pack([kind.tag, kind.accepts and name_of(cls), len(parts)])
        packed += b"".join([_fingerprint(part, known, ancestors) for part in parts])
        ancestors.remove(id(value))
        known[id(value)] = packed if len(packed) <= _LONGEST_FINGERPRINT else MAGIC + xxh3_128_digest(packed), value
    return known[id(value)][0]
