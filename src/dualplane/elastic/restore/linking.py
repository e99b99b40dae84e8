"""Turning the Links in saved states back into what they refer to, for a live State or for a reader."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Container, Mapping
from typing import Any

from torch import Tensor, nn

from dualplane.codec.kinds import objects
from dualplane.codec.kinds.links import Instance, Link
from dualplane.codec.names import find_class, name_of, qualified_name
from dualplane.elastic.items.inventory import Inventory
from dualplane.elastic.items.names import Extra
from dualplane.elastic.items.references import containers
from dualplane.elastic.items.references.containers import Category, Contents, Path, format_path, made_like, refill
from dualplane.elastic.items.references.merging import Merger, RestoreTargets
from dualplane.errors import StateError

_Read = Callable[[str], Any]  # It gives a record's state by its name, with the Links still in it.
_TargetsOf = Callable[[str], RestoreTargets]  # It gives a record's targets by its name.


class DanglingLinkError(StateError):
    """The error for a saved state that refers to something that this program does not have."""


class Linker(abc.ABC):
    """The source of one rank's saved states, each decoded once, with one object wherever there was one."""

    def __init__(self, read: _Read) -> None:
        self._read = read
        self._states: dict[str, Any] = {}
        self._nodes: dict[str, dict[Path, Any]] = {}
        self._unresolved: set[str] = set()
        self._instances: set[int] = set()

    def state(self, name: str) -> Any:
        self._index(name)
        if name in self._unresolved:
            self._unresolved.remove(name)
            self._states[name] = self._resolve(self._states[name])
        return self._states[name]

    @abc.abstractmethod
    def _live(self, link: Link) -> Any:
        """What stands for an item, or for a member of one."""

    @abc.abstractmethod
    def _instance(self, saved: Instance, contents: Contents, name: str, path: Path) -> Any:
        """What stands for an object of the program's own class."""

    def _note(self, node: Any, name: str, path: Path) -> Any:
        """What stands for a saved object at its first mention."""
        return node

    def _shared(self, node: Any, link: Link) -> Any:
        """What stands for it at a later one."""
        return node

    def _index(self, name: str) -> None:
        """Find each object that a Link may point to."""
        if name in self._nodes:
            return
        nodes = self._nodes[name] = {}

        def visit(value: Any, path: Path) -> Any:
            if type(value) is Link or _is_set_with_links(value):
                self._unresolved.add(name)
            category = containers.category_of(type(value))
            if category is Category.MUTABLE or category is Category.FROZEN or type(value) is Instance:
                contents = containers.contents_of(value)
                visited = contents.map(lambda child, step: visit(child, (*path, step)))
                if type(value) is Instance:
                    value = self._instance(value, visited, name, path)
                    self._instances.add(id(value))
                    category = Category.INSTANCE
                elif visited is not contents:
                    value = made_like(value, visited) if category is Category.FROZEN else refill(value, visited)
            if category is not Category.ATOM and not isinstance(value, tuple):
                value = nodes[path] = self._note(value, name, path)
            return value

        self._states[name] = visit(self._read(name), ())

    def _resolve(self, value: Any) -> Any:
        if type(value) is Link:
            return self._follow(value)
        if _is_set_with_links(value):
            members = [self._resolve(one) for one in value]
            if type(value) is frozenset:
                return frozenset(members)
            value.clear()
            value.update(members)
        category = containers.category_of(type(value))
        if category is not Category.MUTABLE and category is not Category.FROZEN and id(value) not in self._instances:
            return value
        contents = containers.contents_of(value)
        resolved = contents.map(lambda child, _: self._resolve(child))
        if resolved is contents:
            return value
        return made_like(value, resolved) if isinstance(value, tuple) else refill(value, resolved)

    def _follow(self, link: Link) -> Any:
        if link.path is None or link.is_member:
            return self._live(link)
        self.state(link.item)
        if link.path not in self._nodes[link.item]:
            raise DanglingLinkError(f"it refers to {format_path(link.item, link.path)}, which was not saved")
        return self._shared(self._nodes[link.item][link.path], link)


class LiveLinker(Linker):
    """The Linker of a restore. It also tells the Merger each saved object's target.

    Args:
        live: The objects that are never saved by value.
        is_own: Whether this process made the commit. If not, a class may since have gained attributes.
    """

    def __init__(
        self, read: _Read, targets_of: _TargetsOf, inventory: Inventory, live: Mapping[Link, Any], *, is_own: bool
    ) -> None:
        super().__init__(read)
        self.merger = Merger()
        self._objects = live
        self._targets_of = targets_of
        self._modules = inventory.modules()  # Their saved tensors are only borrowed.
        self._declarations = inventory.declarations
        self._is_own = is_own

    def _live(self, link: Link) -> Any:
        if link not in self._objects:
            where = format_path(link.item, link.path or ())
            raise DanglingLinkError(f"it refers to {where}, which is not in this State")
        return self.merger.mark_live(self._objects[link])

    def _instance(self, saved: Instance, contents: Contents, name: str, path: Path) -> Any:
        target = self._targets_of(name).get(path)
        is_same_class = qualified_name(name_of(type(target))) == qualified_name(saved.cls)
        if not is_same_class:
            target = self._declarations.example_of(saved.cls)
        if target is None:
            raise StateError(f"{format_path(name, path)} was saved from a {qualified_name(saved.cls)}, and is now none")
        gained = {} if self._is_own or not is_same_class else containers.contents_of(target).attributes
        gained = {key: self.merger.mark_live(one) for key, one in gained.items() if key not in contents.attributes}
        return made_like(target, Contents(contents.items, contents.attributes | gained))

    def _note(self, node: Any, name: str, path: Path) -> Any:
        target = None if name in self._modules else self._targets_of(name).get(path)
        if target is not None and type(node) is Tensor and self.merger.target_of(node) is not node:
            node = node.detach()  # The codec joins two views that are alike.
        self.merger.assign(node, target)
        return node

    def _shared(self, node: Any, link: Link) -> Any:
        if link.item in self._modules and link.path:
            find_live = functools.partial(self._modules[link.item].tensor_at, str(link.path[0]))
            return self.merger.mark_view(node.clone(), find_live)
        target = self.merger.target_of(node)
        return self.merger.mark_live(target) if target is not node and containers.is_parameter(target) else node


class OfflineLinker(Linker):
    """The Linker of `load_checkpoint`, for which a reference to an item is that item's state."""

    def __init__(self, read: _Read, names: Container[str], *, allow_pickle: bool) -> None:
        super().__init__(read)
        self._names = names
        self._allow_pickle = allow_pickle
        self._parameters: dict[Link, Any] = {}

    def whole_state(self, name: str) -> Any:
        """With the part that DDP ignores."""
        state = self.state(name)
        if Extra.IGNORED.of(name) in self._names:
            is_optimizer = Extra.LAYOUT.of(name) in self._names
            (state["state"] if is_optimizer else state).update(self.state(Extra.IGNORED.of(name)) or {})
        return state

    def _live(self, link: Link) -> Any:
        state = self.whole_state(link.item)
        if link.path is None:
            return state
        if len(link.path) != 1 or not isinstance(state, dict):
            return None
        [key] = link.path
        if isinstance(state.get(key), Tensor):
            return self._parameters.setdefault(link, nn.Parameter(state[key], state[key].is_floating_point()))
        prefix = f"{key}."
        part = {str(one).removeprefix(prefix): value for one, value in state.items() if str(one).startswith(prefix)}
        return part or None

    def _instance(self, saved: Instance, contents: Contents, name: str, path: Path) -> Any:
        cls = find_class(saved.cls) if self._allow_pickle else None
        if cls is not None:
            return refill(objects.allocate(cls), contents)
        return contents.attributes if contents.items is None else contents.items


def _is_set_with_links(value: Any) -> bool:
    return type(value) in (set, frozenset) and Link in map(type, value)
