"""A State's items by name, those inside them included, and the names by which they refer to each other."""

from __future__ import annotations

import contextlib
import functools
import keyword
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from dualplane.codec import Codec
from dualplane.codec.kinds.links import Link
from dualplane.elastic.items import gradients
from dualplane.elastic.items.containers import GENERATORS, Path, Sort, has_state_dict, sort_of
from dualplane.elastic.items.generators import GLOBAL_GENERATORS, GeneratorItem, GlobalGenerators
from dualplane.elastic.items.kinds import Facet, Item, ObjectItem, OnResize, PerRank, ValueItem
from dualplane.elastic.items.modules import ModuleItem
from dualplane.elastic.items.optimizers import OptimizerItem, PartitionedOptimizerItem, optimizer_item
from dualplane.elastic.items.packing import Declarations, Homes, Packer, Places, spelled
from dualplane.errors import DualplaneError, StateError, UsageError, ignoring, raise_if_interruption

_PACKING_ORDER = {"module": 0, "generator": 0, "value": 1, "optimizer": 2, "object": 3}  # The first to hold it owns it.


class Inventory:
    """A State's items by name.

    A module, optimizer or other stateful object that an item holds is an inner item, with a name such as `nets['a']`.

    Attributes:
        declared: The names that the program gave.
        on_resize: The setting of each declared item that is per rank.
        homes: For each record, the objects that it held at the commit with the id `commit`.
        common: For each record that may differ by rank, its digest when it last did not.
    """

    def __init__(self, items: Mapping[str, Any], reserved: Collection[str], codec: Codec, rank: int) -> None:
        if not isinstance(items, Mapping):
            raise UsageError(f"State's items must be a dict of names to items, not a {type(items).__name__}")
        for name in items:
            _check_name(name, reserved)
        self.codec = codec
        self.rank = rank
        self.declared = sorted(items)
        self.items: dict[str, Item] = {}
        self.on_resize: dict[str, OnResize] = {}
        for name in self.declared:
            value = items[name]
            if isinstance(value, PerRank):
                self.on_resize[name] = value._on_resize
                value = value._item
            self.items[name] = self._item_of(value)
        self.names = [f"PerRank({name})" if name in self.on_resize else name for name in self.declared]
        self.items[GLOBAL_GENERATORS] = GlobalGenerators(codec.placement.device, codec.placement)
        self.on_resize[GLOBAL_GENERATORS] = None
        self.declarations = Declarations({})
        self.commit = ""
        self.homes: dict[str, Homes] = {}
        self.common: dict[str, str] = {}
        self.sharded: set[str] = set()  # The records that have been found to hold DTensors.
        self.layouts: dict[str, Any] = {}  # Each optimizer's, as it was last captured.
        self._is_declared = False
        self._is_in_use = False
        self._is_set_up = False
        self._holders: dict[str, tuple[str, str]] = {}  # For an item in an attribute: whose, and its path.
        self._twins: set[tuple[str, str]] = set()
        self._functions: dict[Link, Any] = {}
        self._member_names: dict[str, dict[int, tuple[Link, Any]]] = {}
        self._links: dict[str, tuple[list[int], dict[int, Link]]] = {}  # The members' ids, and the Links to them.
        gradients.watch_steps()
        with ignoring(DualplaneError):  # The first call will raise it on every rank.
            self._declare()

    def is_per_rank(self, name: str) -> bool:
        return root_of(name) in self.on_resize or isinstance(self.items[name], PartitionedOptimizerItem)

    def assign(self, name: str, value: Any) -> None:
        old = self.items[name]
        if isinstance(value, PerRank):
            raise UsageError(f"assign the value itself to state.{name}: PerRank belongs in the items given to State")
        if value is old.value:
            return
        new = self._item_of(value)
        if isinstance(old, ValueItem) and isinstance(new, ValueItem):
            old.rebind(value)
        elif not self._is_in_use:
            self.items[name] = new
            self._is_declared = False
        elif (isinstance(old, ValueItem) and id(value) in self.anchors()) or (
            type(new) is type(old) and (isinstance(new, ModuleItem) or type(value) is type(old.value))
        ):
            old.rebind(value)
        else:
            raise UsageError(
                f"state.{name} holds {_a(old.value)}, and cannot be given {_a(value)}: a restart would make the "
                "former again, and could not load the latter into it. Make both before sync(), as two items, "
                "or keep its state_dict() in the item."
            )

    def begin(self, *, is_sync: bool) -> None:
        """The State's first call. A restart finds the items as they are at a sync, or else as they were made."""
        if not self._is_in_use and (is_sync or not self._is_declared):
            self._declare()
        self._is_in_use = True

    def _declare(self) -> None:
        """Find the inner items, and note what each item holds."""
        self.items = {name: self.items[name] for name in (*self.declared, GLOBAL_GENERATORS)}
        self._functions = {}
        self._holders = {}
        self._member_names = {}
        self._links = {}
        states = self._read_and_discover()
        packer = Packer(self.anchors(), can_refill=lambda _: True)
        places: dict[str, Places] = {}
        for name, item in self.in_packing_order():
            found = {} if isinstance(item, ModuleItem) else packer.pack(name, states[name])[1]
            places[name] = item.places(states[name], found, packer)
            if item.attributes is not None:
                places[Facet.ATTRIBUTES.of(name)] = item.attributes.places()
        for name, path, alias in packer.aliases:
            if isinstance(self.items[name], ValueItem):
                places[name][path] = alias
        for name, item in self.items.items():
            if isinstance(item, OptimizerItem):
                item.name_parameters(packer, name)
        self.declarations = Declarations(places)
        self._twins = self._find_twins()
        self._is_declared = True

    def end_set_up(self) -> None:
        """The program has made a commit."""
        if not self._is_set_up:
            self._is_set_up = True
            for item in self.items.values():
                item.end_set_up()

    def follow_changes(self) -> None:
        """Before a commit or a restore: follow an item that has put another object in an attribute's place."""
        found = {
            holder: self.items[holder].held()
            for holder in {holder for holder, _ in self._holders.values()} & self.items.keys()
        }
        for name, (holder, path) in list(self._holders.items()):
            now = found.get(holder, {}).get(path)
            if type(now) is type(self.items[name].value) or (
                isinstance(now, torch.nn.Module) and self.items[name].kind == "module"
            ):
                self.items[name].rebind(now)
            else:
                del self.items[name], self._holders[name]
        for first, second in sorted(self._find_twins() ^ self._twins):
            raise StateError(
                f"state.{first} and state.{second} have become one object, or have ceased to be, and a restart would "
                "make them as they were. Make two, and copy one's state into the other with load_state_dict."
            )

    def _find_twins(self) -> set[tuple[str, str]]:
        firsts: dict[int, str] = {}
        pairs = (
            (firsts.setdefault(id(item.value), name), name)
            for name in self.declared
            if _is_anchor(item := self.items[name])
        )
        return {(first, second) for first, second in pairs if first != second}

    def in_packing_order(self) -> list[tuple[str, Item]]:
        """A wrapper comes after the optimizer inside it, which so owns the state that both give."""
        return sorted(self.items.items(), key=lambda one: (_PACKING_ORDER[one[1].kind], -one[1].load_order, one[0]))

    def anchors(self) -> dict[int, Link]:
        """Links by id, to all that is never saved by value. A module's parts are those of its last `read`."""
        anchors = {id(function): link for link, function in self._functions.items()}
        for name, item in reversed(self.in_packing_order()):
            anchors.update(self._links_to_members(name, item))
        anchors.update({id(item.value): Link(name) for name, item in reversed(self.items.items()) if _is_anchor(item)})
        return anchors

    def live_objects(self) -> dict[Link, Any]:
        """What each Link to a live object stands for."""
        for name in (name for name, item in self.items.items() if isinstance(item, ModuleItem)):
            self.read(name)
        found = {link: member for names in self._member_names.values() for link, member in names.values()}
        for name, item in self.items.items():
            found[Link(name)] = item.value
            found.update({Link(name, (key,), True): member for key, member in item.members().items()})
        return found | self._functions

    def read(self, name: str) -> Any:
        with reading(name):
            return self.items[name].read()

    def clear(self) -> None:
        """Let go of all of the program's objects."""
        for held in (self.items, self.homes, self._functions, self._member_names):
            held.clear()
        self.declarations = Declarations({})

    def _read_and_discover(self) -> dict[str, Any]:
        """Modules go first, so that their submodules are known for parts of them wherever else they turn up."""
        states: dict[str, Any] = {}
        while unread := [(name, item) for name, item in self.in_packing_order() if name not in states]:
            for name, item in unread:
                item.begin()
                states[name] = self.read(name)
                with reading(name):
                    item.declare(states[name])
            anchors = self.anchors()
            packer = Packer(anchors, lambda _: True, functools.partial(self._add_inner, anchors))
            for name, item in unread:
                if not isinstance(item, ModuleItem):
                    packer.pack(name, states[name])
            for name, item in unread:
                for path, inner in item.inner(states[name]).items():
                    if id(inner) not in anchors:
                        self._add_inner(anchors, inner, name + path, ())
                        self._holders[name + path] = name, path
                        self.items[name + path].is_apart = item.is_apart or item.keeps_apart(inner)
        return states

    def _add_inner(self, anchors: dict[int, Link], value: Any, holder: str, path: Path) -> None:
        if id(value) in anchors:
            return
        if sort_of(type(value)) is Sort.FUNCTION:
            anchors[id(value)] = Link(holder, path, True)
            self._functions[anchors[id(value)]] = value
        else:
            name = spelled(holder, path) if path or holder not in self.items else f"{holder}[...]"
            self.items[name] = self._item_of(value)
            anchors[id(value)] = Link(name)

    def _links_to_members(self, name: str, item: Item) -> dict[int, Link]:
        """A member keeps the name that it was declared with, whatever is wrapped around it, or takes over another's."""
        members = item.members()
        ids = list(map(id, members.values()))
        if name not in self._links or self._links[name][0] != ids:
            declared = self._member_names.get(name, {})
            known = {link for link, _ in declared.values()}
            named = self._member_names[name] = {
                at: one if one[0] in known else declared.get(at, one) for at, one in self._name_members(name).items()
            }
            self._links[name] = ids, {at: link for at, (link, _) in named.items()}
        return self._links[name][1]

    def _name_members(self, name: str) -> dict[int, tuple[Link, Any]]:
        members = reversed(list(self.items[name].members().items()))
        return {id(member): (Link(name, (key,), True), member) for key, member in members}

    def _item_of(self, value: Any) -> Item:
        placement = self.codec.placement
        if isinstance(value, torch.nn.Module):
            return ModuleItem(value, placement)
        if isinstance(value, torch.optim.Optimizer):
            return optimizer_item(value, placement)
        if isinstance(value, GENERATORS):
            return GeneratorItem(value, placement)
        if not isinstance(value, type) and has_state_dict(value):
            return ObjectItem(value, placement)
        return ValueItem(value, placement)


def root_of(name: str) -> str:
    """The declared item that a record or an inner item belongs to."""
    return name if name.isidentifier() else name.replace("[", ".").replace(":", ".").partition(".")[0]


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except DualplaneError:
        raise
    except Exception as error:
        raise_if_interruption(error)
        raise StateError(f"item {name!r} could not give its state: {type(error).__name__}: {error}") from error


def _is_anchor(item: Item) -> bool:
    return not isinstance(item, ValueItem | GlobalGenerators)


def _a(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def _check_name(name: object, reserved: Collection[str]) -> None:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
        raise UsageError(
            f"{name!r} cannot name an item of a State. Items are read as attributes, so a name must be an identifier "
            "that does not start with an underscore."
        )
    if name in reserved:
        raise UsageError(f"{name!r} cannot name an item of a State, which uses {', '.join(sorted(reserved))} itself")
