"""Saving references as references: the second mention of any object among a State's items becomes a Link."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dualplane.codec.kinds.links import Instance, Link
from dualplane.codec.names import name_of
from dualplane.codec.skeleton import MAX_DEPTH
from dualplane.elastic.items.references import containers
from dualplane.elastic.items.references.containers import SCALARS, Category, ObjectsByPath, Path, category_of, memory_of
from dualplane.errors import EncodeError

Mentions = dict[int, tuple[str, Path, Any]]  # By an object's id: the record and path of its first mention, and itself.


@dataclass
class Deduplicator:
    """One walk over a State's records, which gives each in a form that the codec can take."""

    links: Mapping[int, Link]  # By id, to the objects that are never saved by value: items, parameters and the like.
    # Whether an object of the program's own class will be there to take its contents at a restore.
    can_refill: Callable[[Any], bool] = lambda _: False
    # Called with each stateful object or function that has no Link, and its record and path.
    discover: Callable[[Any, str, Path], None] = lambda *_: None

    def __post_init__(self) -> None:
        self.aliases: list[tuple[str, Path, Any]] = []  # The later mentions.
        # The state dicts whose tensors later records may refer to. Each has new objects for the same memory.
        self.modules: dict[str, Mapping[str, Any]] = {}
        self._seen: Mentions = {}
        self._may_view_modules = False
        self._name = ""
        self._found: ObjectsByPath = {}

    def add(self, name: str, state: Any, *, may_view_modules: bool = False) -> tuple[Any, ObjectsByPath]:
        """The state, or a copy of its containers that has Links, and the objects that it is the first to mention.

        If it `may_view_modules`, a tensor that is an entry of a module's state dict becomes a Link to that.
        """
        self._may_view_modules = may_view_modules and bool(self.modules)
        self._name = name
        self._found = {}
        return state if type(state) in SCALARS else self._visit(state, ()), self._found

    def mentions_in(self, name: str) -> Mentions:
        return {at: mention for at, mention in self._seen.items() if mention[0] == name}

    def add_again(self, mentions: Mentions) -> bool:
        """Take a record as an earlier walk found it, unless another has since become the first to hold a part of it."""
        if not mentions.keys().isdisjoint(self._seen.keys()):
            return False
        self._seen.update(mentions)
        return True

    def ids(self) -> set[int]:
        """Those of all the objects that it has seen or has Links to."""
        return {*self._seen, *self.links}

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._seen

    def can_link(self, value: Any) -> bool:
        return id(value) in self.links or id(value) in self._seen

    @functools.cached_property
    def _entries(self) -> dict[int, list[tuple[str, str]]]:
        """The items and keys of the modules' tensors, by address."""
        entries = defaultdict(list)
        for name, state in self.modules.items():
            for key, tensor in state.items():
                entries[containers.address_of(tensor)].append((name, key))
        return entries

    def _link_to_entry(self, value: Any) -> Link | None:
        for name, key in self._entries.get(containers.address_of(value) or -1, ()):
            if memory_of(self.modules[name][key]) == memory_of(value) and not containers.is_parameter(value):
                return Link(name, (key,))
        return None

    def _visit(self, value: Any, path: Path) -> Any:
        if (link := self.links.get(id(value))) is not None:
            return link
        cls = type(value)
        if cls is Tensor and self._may_view_modules and (link := self._link_to_entry(value)) is not None:
            self._found[path] = value
            return link
        is_leaf = cls is Tensor or (cls is dict and SCALARS.issuperset(map(type, (*value, *value.values()))))
        is_leaf = is_leaf or (cls is list and SCALARS.issuperset(map(type, value)))
        if is_leaf and id(value) not in self._seen:  # The commonest cases.
            self._seen[id(value)] = self._name, path, value
            self._found[path] = value
            return value
        category = category_of(cls)
        if category is Category.STATEFUL or category is Category.FUNCTION:
            self.discover(value, self._name, path)
            return value
        if cls is frozenset:
            return self._with_links(value)
        if category is Category.ATOM or len(path) > MAX_DEPTH // 2:
            return value
        is_instance = category is Category.INSTANCE or (cls is defaultdict and not _has_plain_factory(value))
        if is_instance and not self.can_refill(value):
            return value
        if category is not Category.FROZEN:
            if (first := self._seen.get(id(value))) is not None:
                self.aliases.append((self._name, path, value))
                return Link(first[0], first[1])
            self._seen[id(value)] = self._name, path, value
            self._found[path] = value
        if category is Category.LEAF:
            return self._with_links(value) if cls is set else value
        contents = containers.contents_of(value)
        linked = contents.map(lambda child, step: self._visit(child, (*path, step)))
        if is_instance:
            return Instance(name_of(cls), *linked)
        return value if linked is contents else containers.made_like(value, linked)

    def _with_links(self, members: set[Any] | frozenset[Any]) -> Any:
        if self.links.keys().isdisjoint(map(id, members)):
            return members
        return type(members)(self.links.get(id(one), one) for one in members)


class MemberLinks:
    """The Links to one item's members, such as a module's parameters.

    A member keeps the name that it was declared with, whatever is wrapped around it, or takes over another's.
    """

    def __init__(self) -> None:
        self.objects: dict[Link, Any] = {}
        self._ids: list[int] = []
        self._links: dict[int, Link] = {}

    def update(self, item: str, members: Mapping[str, Any]) -> dict[int, Link]:
        """The Links by id, to the members that the item has now."""
        ids = list(map(id, members.values()))
        if ids != self._ids:
            self._ids = ids
            named = {id(one): (Link(item, (key,), True), one) for key, one in reversed(list(members.items()))}
            former = self._links
            self._links = {
                at: link if link in self.objects else former.get(at, link) for at, (link, _) in named.items()
            }
            self.objects = {self._links[at]: one for at, (_, one) in named.items()}
        return self._links


def objects_in(value: Any, links: Mapping[int, Link] | None = None, prefix: Path = ()) -> ObjectsByPath:
    """The objects with an identity in a value by itself."""
    if type(value) is list and SCALARS.issuperset(map(type, value)):
        return {prefix: value}
    _, found = Deduplicator(links or {}).add("", value)
    return {(*prefix, *path): one for path, one in found.items()} if prefix else found


def refuse_undeclared(value: Any, name: str, path: Path, *, allow_pickle: bool) -> None:
    """Raise for a stateful object that an item has gained, unless a copy of it would do and can be pickled."""
    parts = (value, *getattr(value, "__dict__", {}).values())
    is_tied = any(isinstance(part, torch.optim.Optimizer) for part in parts)
    if category_of(type(value)) is Category.STATEFUL and (is_tied or not allow_pickle):
        raise EncodeError(
            f"item {name!r} cannot be committed: {containers.format_path(name, path)} is a {type(value).__name__} that "
            "was not there at the State's first call, so a restart would have none to load it into. Make it before "
            "sync(), or keep its state_dict() instead."
        )


def _has_plain_factory(mapping: defaultdict[Any, Any]) -> bool:
    return getattr(mapping.default_factory, "__module__", "builtins") in ("builtins", "collections")
