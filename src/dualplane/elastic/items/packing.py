"""Saving references as references: the second mention of any object among a State's items becomes a Link."""

from __future__ import annotations

import functools
import json
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from dualplane.codec.kinds.links import Instance, Link
from dualplane.codec.names import name_of, qualified_name
from dualplane.codec.skeleton import MAX_DEPTH
from dualplane.codec.writer import identity
from dualplane.elastic.items.containers import SCALARS, Path, Sort, contents_of, is_parameter, made_like, sort_of
from dualplane.errors import EncodeError
from dualplane.memory.strides import wraps_others

NO_MOVES = "[]"
_HEAVY_BYTES = 1 << 20

Places = dict[Path, Any]  # The objects with an identity in one record, each at its first path.


class Packer:
    """One walk over a State's records, which gives each in a form that the codec can take.

    Args:
        anchors: Links by id, to the objects that are never saved by value: items, parameters and the like.
        can_refill: Whether an object of the program's own class will be there to take its contents at a restore.
        discover: Called with each stateful object or function that is no anchor, and its record and path.
    """

    def __init__(
        self,
        anchors: Mapping[int, Link],
        can_refill: Callable[[Any], bool] = lambda _: False,
        discover: Callable[[Any, str, Path], None] = lambda *_: None,
    ) -> None:
        self.anchors = anchors
        self.aliases: list[tuple[str, Path, Any]] = []  # The later mentions.
        self._can_refill = can_refill
        self._discover = discover
        self._seen: dict[int, tuple[str, Path, Any]] = {}
        self._modules: dict[str, Mapping[str, Any]] = {}
        self._may_view_modules = False
        self._name = ""
        self._places: Places = {}

    def pack(self, name: str, state: Any, *, may_view_modules: bool = False) -> tuple[Any, Places]:
        """The state, or a copy of its containers that has Links, and its places.

        If it `may_view_modules`, a tensor that is an entry of an offered state dict becomes a Link to that.
        """
        self._may_view_modules = may_view_modules and bool(self._modules)
        self._name = name
        self._places = {}
        return state if type(state) in SCALARS else self._visit(state, ()), self._places

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._seen

    def offer(self, name: str, state: Mapping[str, Any]) -> None:
        """Let later records refer to a module's tensors. Every state dict has new objects for the same memory."""
        self._modules[name] = state

    @functools.cached_property
    def _entries(self) -> dict[int, list[tuple[str, str]]]:
        """The offered tensors' items and keys, by address."""
        entries = defaultdict(list)
        for name, state in self._modules.items():
            for key, tensor in state.items():
                entries[address_of(tensor)].append((name, key))
        return entries

    def _link_to_entry(self, value: Any) -> Link | None:
        for name, key in self._entries.get(address_of(value) or -1, ()):
            if memory_of(self._modules[name][key]) == memory_of(value) and not is_parameter(value):
                return Link(name, (key,))
        return None

    def _visit(self, value: Any, path: Path) -> Any:
        if (link := self.anchors.get(id(value))) is not None:
            return link
        cls = type(value)
        if cls is Tensor and self._may_view_modules and (link := self._link_to_entry(value)) is not None:
            self._places[path] = value
            return link
        is_leaf = cls is Tensor or (cls is dict and SCALARS.issuperset(map(type, (*value, *value.values()))))
        if is_leaf and id(value) not in self._seen:  # The commonest cases.
            self._seen[id(value)] = self._name, path, value
            self._places[path] = value
            return value
        sort = sort_of(type(value))
        if sort is Sort.STATEFUL or sort is Sort.FUNCTION:
            self._discover(value, self._name, path)
            return value
        if type(value) is frozenset:
            return self._with_links(value)
        if sort is Sort.ATOM or len(path) > MAX_DEPTH // 2:
            return value
        is_instance = sort is Sort.INSTANCE or (type(value) is defaultdict and not _has_plain_factory(value))
        if is_instance and not self._can_refill(value):
            return value
        if sort is not Sort.FROZEN:
            if (first := self._seen.get(id(value))) is not None:
                self.aliases.append((self._name, path, value))
                return Link(first[0], first[1])
            self._seen[id(value)] = self._name, path, value
            self._places[path] = value
        if sort is Sort.LEAF:
            return self._with_links(value) if type(value) is set else value
        contents = contents_of(value)
        packed = contents.map(lambda child, step: self._visit(child, (*path, step)))
        if is_instance:
            return Instance(name_of(type(value)), *packed)
        return value if packed is contents else made_like(value, packed)

    def _with_links(self, members: set[Any] | frozenset[Any]) -> Any:
        if self.anchors.keys().isdisjoint(map(id, members)):
            return members
        return type(members)(self.anchors.get(id(one), one) for one in members)


class Homes:
    """The objects that a record's saved values go back into, by path. It keeps no large plain tensor alive."""

    def __init__(self, places: Mapping[Path, Any] | None = None) -> None:
        self._held: dict[Path, Any] = {}
        self.update(places or {})

    def get(self, path: Path) -> Any:
        held = self._held.get(path)
        return held() if type(held) is weakref.ref else held

    def update(self, places: Mapping[Path, Any]) -> None:
        self._held.update(places)
        self._held.update(
            {at: weakref.ref(one) for at, one in places.items() if type(one) is Tensor and _is_heavy(one)}
        )

    def places(self) -> Places:
        return {path: self.get(path) for path in self._held}


class Declarations:
    """The objects that a State's records held at its first call. A new process has their like at the same paths."""

    def __init__(self, places: Mapping[str, Places]) -> None:
        self._homes = {name: Homes(own) for name, own in places.items() if own}
        self._others = {id(one): one for own in places.values() for one in own.values() if _needs_home(one)}
        self._examples = {
            qualified_name(name_of(type(one))): one for one in self._others.values() if type(one) is not defaultdict
        }

    def can_restore(self, value: Any) -> bool:
        """Whether a new process will have this object, or one of its class."""
        return id(value) in self._others or type(self.example_of(name_of(type(value)))) is type(value)

    def example_of(self, cls: str) -> Any:
        return self._examples.get(qualified_name(cls))

    def moves(self, places: Mapping[str, Places]) -> dict[str, str]:
        """For each record, as JSON, the paths that hold another object than they did, and where that one began."""
        moves: defaultdict[str, dict[Path, Any]] = defaultdict(dict)
        whereabouts: dict[int, tuple[str, Path]] = {}
        for name, homes in self._homes.items():
            now = places.get(name, {})
            for path, declared in homes.places().items():
                if declared is not None and now.get(path) is declared:
                    continue
                whereabouts = whereabouts or {id(one): (at, way) for at in places for way, one in places[at].items()}
                found = whereabouts.get(id(declared))
                if found is not None and self._at(*found) is not declared:
                    moves[found[0]][found[1]] = (name, path)
                if path in now:
                    moves[name].setdefault(path, None)
                    if found is None and id(declared) not in self._others:
                        homes.update({path: None})  # Or it would hold what the program has let go.
        return {name: json.dumps(list(moves[name].items())) for name in places if name in self._homes or name in moves}

    def homes(self, name: str, moves: str) -> Homes:
        """The homes for a record that another process saved with these `moves`.

        Format 1 has none, so what was declared may have been replaced, and be the program's data.
        """
        places = self._homes[name].places() if name in self._homes else {}
        if not moves:
            return Homes(
                {at: one for at, one in places.items() if is_parameter(one) or (isinstance(one, Tensor) and not at)}
            )
        homes = Homes(places)
        for path, origin in json.loads(moves):
            homes.update({tuple(path): origin and self._at(origin[0], tuple(origin[1]))})
        return homes

    def _at(self, name: str, path: Path) -> Any:
        return self._homes[name].get(path) if name in self._homes else None


def survey(value: Any, anchors: Mapping[int, Link] | None = None, prefix: Path = ()) -> Places:
    """The places of a value by itself."""
    places = Packer(anchors or {}).pack("", value)[1]
    return {(*prefix, *path): one for path, one in places.items()} if prefix else places


def memory_of(value: Any) -> tuple[Any, ...] | None:
    """Equal for two plain tensors that are the same view of the same memory."""
    return identity(value) if address_of(value) else None


def address_of(value: Any) -> int:
    """Where a plain dense tensor's elements start, or 0."""
    cls: type = type(value)
    is_dense = _has_elements(cls) and value.layout is torch.strided and not value.is_nested
    return value.data_ptr() if is_dense else 0


@functools.lru_cache(maxsize=256)
def _has_elements(cls: type) -> bool:
    is_lazy = issubclass(cls, torch.nn.parameter.UninitializedTensorMixin)  # type: ignore[attr-defined]
    return issubclass(cls, Tensor) and not wraps_others(cls) and not is_lazy


def refuse_newcomer(value: Any, name: str, path: Path, *, allow_pickle: bool) -> None:
    """Raise for a stateful object that an item has gained, unless a copy of it would do and can be pickled."""
    parts = (value, *getattr(value, "__dict__", {}).values())
    is_tied = any(isinstance(part, torch.optim.Optimizer) for part in parts)
    if sort_of(type(value)) is Sort.STATEFUL and (is_tied or not allow_pickle):
        raise EncodeError(
            f"item {name!r} cannot be committed: {spelled(name, path)} is a {type(value).__name__} that was not there "
            "at the State's first call, so a restart would have none to load it into. Make it before sync(), "
            "or keep its state_dict() instead."
        )


def spelled(name: str, path: Path) -> str:
    """`nets['a'].head`."""
    return name + "".join(step if isinstance(step, str) and step[:1] == "." else f"[{step!r}]" for step in path)


def _is_heavy(tensor: Tensor) -> bool:
    """Others are held as they are, since torch cannot swap a tensor that has a weak reference."""
    return tensor.numel() * tensor.itemsize > _HEAVY_BYTES


def _has_plain_factory(mapping: defaultdict[Any, Any]) -> bool:
    return getattr(mapping.default_factory, "__module__", "builtins") in ("builtins", "collections")


def _needs_home(value: Any) -> bool:
    return sort_of(type(value)) is Sort.INSTANCE or type(value) is defaultdict
