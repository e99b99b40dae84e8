"""A State's items by name, those inside them included: which are per rank, and how they refer to each other."""

import contextlib
import functools
import keyword
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Generic, Literal, TypeVar

import torch

from dualplane import rng
from dualplane.codec import Codec, Placement
from dualplane.codec.kinds.links import Link
from dualplane.data import cursor_of
from dualplane.elastic.items import shards
from dualplane.elastic.items.extras import steps
from dualplane.elastic.items.extras.attributes import Changes
from dualplane.elastic.items.kinds.base import Item
from dualplane.elastic.items.kinds.frozen import TrainableOnly
from dualplane.elastic.items.kinds.generators import GeneratorItem, GlobalGenerators
from dualplane.elastic.items.kinds.modules import ModuleItem
from dualplane.elastic.items.kinds.objects import ObjectItem, ValueItem
from dualplane.elastic.items.kinds.optimizers import OptimizerItem, PartitionedItem, is_partitioned
from dualplane.elastic.items.kinds.tracked import Tracked, TrackedItem
from dualplane.elastic.items.memos import Memos
from dualplane.elastic.items.names import GLOBAL_GENERATORS, Extra, root_of
from dualplane.elastic.items.references import containers
from dualplane.elastic.items.references.containers import Category, ObjectsByPath, Path
from dualplane.elastic.items.references.deduplication import Deduplicator, MemberLinks, objects_in
from dualplane.elastic.items.references.merging import Declarations, RestoreTargets
from dualplane.errors import DualplaneError, StateError, UsageError, ignoring, raise_if_interruption

T = TypeVar("T")
OnResize = Literal["reset", "error"] | Callable[[list[Any], int, int], Any] | None
ShareAttributes = Callable[[list[Changes], int, int], Changes]  # As an `on_resize` function, for changed attributes.

_SAVING_ORDER = {"module": 0, "generator": 0, "value": 1, "optimizer": 2, "object": 3}  # The first to hold it owns it.


class PerRank(Generic[T]):
    """A mark on a State's item that says that it is each rank's own, where others are replicas.

    After a restart, rank r gets what rank r committed.

    Args:
        item: Anything that can be an item.
        on_resize: What happens at another world size. `"error"` raises StateError, `"reset"` keeps the item's initial
            value, and a function is called as `fn(old_values, rank, world_size)` with the old ranks' states, and
            returns this rank's. The default is `"error"`, except that a generator goes on.

    Raises:
        ValueError: `on_resize` is none of these, or `item` is itself a PerRank.
    """

    def __init__(self, item: T, on_resize: OnResize = None) -> None:
        if not callable(on_resize) and on_resize not in (None, "reset", "error"):
            raise UsageError(f"PerRank's on_resize must be 'reset', 'error' or a function, not {on_resize!r}")
        if isinstance(item, PerRank):
            raise UsageError("PerRank takes the item itself, not another PerRank")
        self._item = item
        self._on_resize = on_resize

    def __repr__(self) -> str:
        return f"PerRank({self._item!r}, on_resize={self._on_resize!r})"


class Inventory:
    """A State's items by name.

    A module, optimizer or other stateful object that an item holds is an inner item, with a name such as `nets['a']`.
    """

    def __init__(self, items: Mapping[str, Any], reserved: Collection[str], codec: Codec, rank: int) -> None:
        _check_names(items, reserved)
        self.codec = codec
        self.rank = rank
        self.declared = sorted(items)  # The names that the program gave.
        self.on_resize: dict[str, OnResize] = {}  # The setting of each declared item that is per rank.
        self.share_attributes: dict[str, ShareAttributes] = {}  # For replicas whose attributes a trainer knows.
        values = dict(items)
        for name in self.declared:
            if isinstance(wrapper := items[name], PerRank):
                values[name] = wrapper._item  # noqa: SLF001
                self.on_resize[name] = wrapper._on_resize  # noqa: SLF001
        self.items = {name: _item_of(values[name], codec.placement) for name in self.declared}
        self.trainable_only = {name for name in self.declared if isinstance(values[name], TrainableOnly)}
        marked = {name: f"TrainableOnly({name})" if name in self.trainable_only else name for name in self.declared}
        self.names = [f"PerRank({one})" if name in self.on_resize else one for name, one in marked.items()]
        self.items[GLOBAL_GENERATORS] = GlobalGenerators(codec.placement.device, codec.placement)
        self.on_resize[GLOBAL_GENERATORS] = None
        self.commit = ""
        self.targets: dict[str, RestoreTargets] = {}  # The objects that each record held at the commit with that id.
        self.common: dict[str, str] = {}  # For each record that may differ by rank, its digest when it last did not.
        self.sharded: set[str] = set()  # The records that have been found to hold DTensors.
        self.layouts: dict[str, Any] = {}  # Each optimizer's, as it was last captured.
        self.memos = Memos()
        self.is_set_up = False
        self._links: dict[int, Link] = {}
        self._linked: list[Any] = []  # The objects that those were made from.
        self._has_rebound = False  # Whether an item may have become another's object, or have ceased to be.
        self._is_declared = False
        self._is_in_use = False
        steps.watch_steps()
        with ignoring(DualplaneError):  # The first call will raise it on every rank.
            self._declare()

    def begin(self, *, is_sync: bool) -> None:
        """The State's first call. A restart finds the items as they are at a sync, or else as they were made."""
        if not self._is_in_use and (is_sync or not self._is_declared):
            self._declare()
        self._is_in_use = True

    def reopen(self) -> None:
        """Let any item be assigned anything, until the next `begin`."""
        self._is_in_use = False

    def end_set_up(self) -> None:
        """The program has made a commit."""
        if not self.is_set_up:
            self.is_set_up = True
            for item in self.items.values():
                item.end_set_up()

    def assign(self, name: str, value: Any) -> None:
        old = self.items[name]
        if isinstance(value, PerRank) or (isinstance(value, TrainableOnly) and self._is_in_use):
            mark = type(value).__name__
            raise UsageError(f"assign the value itself to state.{name}: {mark} belongs in the items given to State")
        if value is old.value:
            return
        if isinstance(value, TrainableOnly):
            self.trainable_only.add(name)
        lacks_mark = name in self.trainable_only and not isinstance(value, TrainableOnly)
        new = _item_of(TrainableOnly(value) if lacks_mark else value, self.codec.placement)
        if isinstance(old, ValueItem) and isinstance(new, ValueItem):
            old.rebind(value)
            return
        self._has_rebound = True
        self.memos.renewal = None
        if not self._is_in_use:
            self.items[name] = new
            self._is_declared = False
        elif (type(new) is type(old) and _can_replace(old, value)) or (
            isinstance(old, ValueItem) and id(value) in self.links()
        ):
            old.rebind(value)
        else:
            raise UsageError(
                f"state.{name} holds {_a(old.value)}, and cannot be given {_a(value)}: a restart would make the "
                "former again, and could not load the latter into it. Make both before sync(), as two items, "
                "or keep its state_dict() in the item."
            )

    def follow_changes(self) -> None:
        """Before a commit or a restore: follow an item that has put another object in an attribute's place."""
        if not (self._holders or self._has_rebound):
            return
        holders = {holder for holder, _ in self._holders.values()}
        held = {holder: self.items[holder].held() for holder in holders & self.items.keys()}
        for name, (holder, path) in list(self._holders.items()):
            now = held.get(holder, {}).get(path)
            if now is not self.items[name].value:
                self.memos.renewal = None
            if _can_replace(self.items[name], now):
                self.items[name].rebind(now)
            else:
                del self.items[name], self._holders[name]
        for first, second in sorted(self._find_aliases() ^ self._aliases):
            raise StateError(
                f"state.{first} and state.{second} have become one object, or have ceased to be, and a restart would "
                "make them as they were. Make two, and copy one's state into the other with load_state_dict."
            )
        self._has_rebound = False

    def clear(self) -> None:
        """Let go of all of the program's objects."""
        for held in (self.items, self.targets, self._functions, self._members, self.memos, self._linked):
            held.clear()
        self.declarations = Declarations({})

    def read(self, name: str) -> Any:
        try:
            return self.items[name].read()
        except Exception:
            with reading(name):  # Entering it only now saves each commit the time.
                raise

    def is_per_rank(self, name: str) -> bool:
        return root_of(name) in self.on_resize or isinstance(self.items[name], PartitionedItem)

    def stage_of(self, name: str) -> int | None:
        """The lowest of the ranks that share a per-rank item through its DTensors, as a pipeline's stage is shared."""
        item = self.items[name]
        if isinstance(item, GeneratorItem) or not shards.are_in_use():
            return None
        if isinstance(item, OptimizerItem):
            return shards.lowest_rank(item.parameters())
        if isinstance(item, ModuleItem):
            return shards.lowest_rank(item.trainables({}).values())
        return shards.lowest_rank(objects_in(self.read(name)).values())

    def modules(self) -> dict[str, ModuleItem]:
        return {name: item for name, item in self.items.items() if isinstance(item, ModuleItem)}

    def with_frozen(self) -> dict[str, ModuleItem]:
        """The modules that are marked as TrainableOnly."""
        return {name: item for name in sorted(self.trainable_only) if isinstance(item := self.items[name], ModuleItem)}

    def has_suspects(self) -> bool:
        """Whether a weight that is left out as frozen has to be hashed before a commit is made."""
        return any(item.frozen.is_suspect for item in self.with_frozen().values())

    def in_saving_order(self) -> list[tuple[str, Item]]:
        """A wrapper comes after the optimizer inside it, which so owns the state that both give."""
        return sorted(self.items.items(), key=lambda one: (_SAVING_ORDER[one[1].kind], -one[1].load_order, one[0]))

    def links(self) -> dict[int, Link]:
        """Links by id, to all that is never saved by value. A module's parts are those of its last `read`.

        It is the same dict for as long as it has the same contents.
        """
        linked = [one for item in self.items.values() if _is_linked(item) for one in (item.value, item.members())]
        if len(linked) != len(self._linked) or not all(map(operator.is_, linked, self._linked)):
            if (links := self._find_links()) != self._links:
                self._links = links
            self._linked = linked
        return self._links

    def live_objects(self) -> dict[Link, Any]:
        """What each Link to a live object stands for."""
        for name in self.modules():
            self.read(name)
        found = {link: member for members in self._members.values() for link, member in members.objects.items()}
        for name, item in self.items.items():
            found[Link(name)] = item.value
            found.update({Link(name, (key,), True): member for key, member in item.members().items()})
        return found | self._functions

    def _declare(self) -> None:
        """Find the inner items, and note what each item holds.

        This runs when the State is made, since its first call may be a commit that follows some training. It runs
        again at a first sync, since the program may have moved, wrapped or changed the items in between.
        """
        self.items = {name: self.items[name] for name in (*self.declared, GLOBAL_GENERATORS)}
        self._holders: dict[str, tuple[str, str]] = {}  # For an item in an attribute: whose, and its path.
        self._functions: dict[Link, Any] = {}
        self._members: defaultdict[str, MemberLinks] = defaultdict(MemberLinks)
        states = self._read_and_discover()
        self._links = self._find_links()
        self._linked = []
        deduplicator = Deduplicator(self.links(), can_refill=lambda _: True)
        targets: dict[str, ObjectsByPath] = {}
        for name, item in self.in_saving_order():
            found = {} if isinstance(item, ModuleItem) else deduplicator.add(name, states[name])[1]
            for path in [path for path, one in found.items() if isinstance(one, TrainableOnly)]:
                where = containers.format_path(name, path)
                raise UsageError(f"{where} is a TrainableOnly inside an item. Give it to State as an item of its own.")
            targets[name] = item.targets(states[name], found, deduplicator)
            if item.attributes is not None:
                targets[Extra.ATTRIBUTES.of(name)] = item.attributes.targets()
        for name, path, alias in deduplicator.aliases:
            if isinstance(self.items[name], ValueItem):
                targets[name][path] = alias
        for name, item in self.items.items():
            if isinstance(item, OptimizerItem):
                item.declare_groups(deduplicator, name)
        self.declarations = Declarations(targets)
        self._aliases = self._find_aliases()
        self._is_declared = True

    def _find_links(self) -> dict[int, Link]:
        links = {id(function): link for link, function in self._functions.items()}
        for name, item in reversed(self.in_saving_order()):
            links.update(self._members[name].update(name, item.members()))
        links.update({id(item.value): Link(name) for name, item in reversed(self.items.items()) if _is_linked(item)})
        return links

    def _read_and_discover(self) -> dict[str, Any]:
        """Modules go first, so that their submodules are known for parts of them wherever else they turn up."""
        states: dict[str, Any] = {}
        while unread := [(name, item) for name, item in self.in_saving_order() if name not in states]:
            for name, item in unread:
                if cursor := cursor_of(item.value):
                    cursor.begin_run()
                with reading(name):
                    states[name] = item.read()
                    item.declare(states[name])
            links = self._find_links()
            deduplicator = Deduplicator(links, lambda _: True, functools.partial(self._add_inner, links))
            for name, item in unread:
                if not isinstance(item, ModuleItem):
                    deduplicator.add(name, states[name])
            for name, item in unread:
                for path, inner in item.inner_items(states[name]).items():
                    if id(inner) not in links:
                        self._add_inner(links, inner, name + path, ())
                        self._holders[name + path] = name, path
                        self.items[name + path].is_rank_local = item.is_rank_local or item.holds_locally(inner)
        return states

    def _add_inner(self, links: dict[int, Link], value: Any, holder: str, path: Path) -> None:
        if containers.category_of(type(value)) is Category.FUNCTION:
            links[id(value)] = Link(holder, path, True)
            self._functions[links[id(value)]] = value
        else:
            name = containers.format_path(holder, path) if path or holder not in self.items else f"{holder}[...]"
            self.items[name] = _item_of(value, self.codec.placement)
            links[id(value)] = Link(name)

    def _find_aliases(self) -> set[tuple[str, str]]:
        """The pairs of declared names that are for one object."""
        firsts: dict[int, str] = {}
        names = [name for name in self.declared if _is_linked(self.items[name])]
        pairs = ((firsts.setdefault(id(self.items[name].value), name), name) for name in names)
        return {(first, second) for first, second in pairs if first != second}


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except DualplaneError:
        raise
    except Exception as error:
        raise_if_interruption(error)
        raise StateError(f"item {name!r} could not give its state: {type(error).__name__}: {error}") from error


def _item_of(value: Any, placement: Placement) -> Item:
    if isinstance(value, TrainableOnly):
        return ModuleItem(value._module, placement, trainable_only=True)  # noqa: SLF001
    if isinstance(value, torch.nn.Module):
        return ModuleItem(value, placement)
    if isinstance(value, torch.optim.Optimizer):
        return PartitionedItem(value, placement) if is_partitioned(value) else OptimizerItem(value, placement)
    if isinstance(value, Tracked):
        return TrackedItem(value, placement)
    if isinstance(value, rng.GENERATORS):
        return GeneratorItem(value, placement)
    if not isinstance(value, type) and containers.has_state_dict(value):
        return ObjectItem(value, placement)
    return ValueItem(value, placement)


def _is_linked(item: Item) -> bool:
    """Whether other items that hold its object save a Link to it."""
    return not isinstance(item, (ValueItem, GlobalGenerators))


def _can_replace(item: Item, value: Any) -> bool:
    """Whether a restart could load that object's state into the one that the item was declared with."""
    return type(value) is type(item.value) or (isinstance(item, ModuleItem) and isinstance(value, torch.nn.Module))


def _a(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def _check_names(items: object, reserved: Collection[str]) -> None:
    if not isinstance(items, Mapping):
        raise UsageError(f"State's items must be a dict of names to items, not a {type(items).__name__}")
    for name in items:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
            raise UsageError(
                f"{name!r} cannot name an item of a State. Items are read as attributes, so a name must be an "
                "identifier that does not start with an underscore."
            )
        if name in reserved:
            taken = ", ".join(sorted(reserved))
            raise UsageError(f"{name!r} cannot name an item of a State, which uses {taken} itself")
