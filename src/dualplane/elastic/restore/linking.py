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
from dualplane.elastic.items.containers import (
    Contents,
    Path,
    Sort,
    contents_of,
    is_parameter,
    made_like,
    refill,
    sort_of,
)
from dualplane.elastic.items.kinds import Facet
from dualplane.elastic.items.merging import Merger
from dualplane.elastic.items.modules import ModuleItem
from dualplane.elastic.items.packing import Declarations, Homes, spelled
from dualplane.errors import StateError


class DanglingLinkError(StateError):
    """A saved state refers to something that this program does not have."""


class Linker(abc.ABC):
    """The source of one rank's saved states, each decoded once, with one object wherever there was one.

    Args:
        read: Gives a record's state by its name, with the Links still in it.
    """

    def __init__(self, read: Callable[[str], Any]) -> None:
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
    def _instance(self, saved: Instance, contents: Contents, name: str, path: Path) -> Any: ...

    def _note(self, node: Any, name: str, path: Path) -> Any:
        return node

    def _shared(self, node: Any, link: Link) -> Any:
        return node

    def _index(self, name: str) -> None:
        """Find each object that a Link may point to."""
        if name in self._nodes:
            return
        nodes = self._nodes[name] = {}

        def visit(value: Any, path: Path) -> Any:
            if type(value) is Link:
                self._unresolved.add(name)
                return value
            if _is_set_with_links(value):
                self._unresolved.add(name)
            sort = sort_of(type(value))
            if sort is Sort.MUTABLE or sort is Sort.FROZEN or type(value) is Instance:
                contents = contents_of(value)
                visited = contents.map(lambda child, step: visit(child, (*path, step)))
                if type(value) is Instance:
                    value = self._instance(value, visited, name, path)
                    self._instances.add(id(value))
                    sort = Sort.INSTANCE
                elif visited is not contents:
                    value = made_like(value, visited) if sort is Sort.FROZEN else refill(value, visited)
            if sort is not Sort.ATOM and not isinstance(value, tuple):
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
        sort = sort_of(type(value))
        if sort is not Sort.MUTABLE and sort is not Sort.FROZEN and id(value) not in self._instances:
            return value
        contents = contents_of(value)
        resolved = contents.map(lambda child, _: self._resolve(child))
        if resolved is contents:
            return value
        return made_like(value, resolved) if isinstance(value, tuple) else refill(value, resolved)

    def _follow(self, link: Link) -> Any:
        if link.path is None or link.is_member:
            return self._live(link)
        self.state(link.item)
        if link.path not in self._nodes[link.item]:
            raise DanglingLinkError(f"it refers to {spelled(link.item, link.path)}, which was not saved")
        return self._shared(self._nodes[link.item][link.path], link)


class LiveLinker(Linker):
    """The Linker of a restore. It also tells the Merger where each saved object's home is.

    Args:
        live: The objects that are never saved by value.
        homes: Gives a record's homes by its name.
        modules: The items whose saved tensors are only borrowed.
        is_own: Whether this process made the commit. If not, a class may since have gained attributes.
    """

    def __init__(
        self,
        read: Callable[[str], Any],
        live: Mapping[Link, Any],
        homes: Callable[[str], Homes],
        modules: Mapping[str, ModuleItem],
        declarations: Declarations,
        *,
        is_own: bool,
    ) -> None:
        super().__init__(read)
        self.merger = Merger()
        self._objects = live
        self._homes = homes
        self._modules = modules
        self._declarations = declarations
        self._is_own = is_own

    def _live(self, link: Link) -> Any:
        if link not in self._objects:
            raise DanglingLinkError(f"it refers to {spelled(link.item, link.path or ())}, which is not in this State")
        return self.merger.leave(self._objects[link])

    def _instance(self, saved: Instance, contents: Contents, name: str, path: Path) -> Any:
        home = self._homes(name).get(path)
        is_at_home = qualified_name(name_of(type(home))) == qualified_name(saved.cls)
        if not is_at_home and (home := self._declarations.example_of(saved.cls)) is None:
            raise StateError(f"{spelled(name, path)} was saved from a {qualified_name(saved.cls)}, and is now none")
        gained = {} if self._is_own or not is_at_home else contents_of(home).attributes
        gained = {key: self.merger.leave(one) for key, one in gained.items() if key not in contents.attributes}
        return made_like(home, Contents(contents.items, contents.attributes | gained))

    def _note(self, node: Any, name: str, path: Path) -> Any:
        home = None if name in self._modules else self._homes(name).get(path)
        if home is not None and type(node) is Tensor and self.merger.home_of(node) is not node:
            node = node.detach()  # The codec joins two views that are alike.
        self.merger.assign(node, home)
        return node

    def _shared(self, node: Any, link: Link) -> Any:
        if link.item in self._modules and link.path:
            return self.merger.stand_in(
                node.clone(), functools.partial(self._modules[link.item].tensor_at, str(link.path[0]))
            )
        home = self.merger.home_of(node)
        return self.merger.leave(home) if home is not node and is_parameter(home) else node


class OfflineLinker(Linker):
    """The Linker of `load_checkpoint`, for which a reference to an item is that item's state."""

    def __init__(self, read: Callable[[str], Any], names: Container[str], *, allow_pickle: bool) -> None:
        super().__init__(read)
        self._names = names
        self._allow_pickle = allow_pickle
        self._parameters: dict[Link, Any] = {}

    def whole_state(self, name: str) -> Any:
        """With the part that DDP ignores."""
        state = self.state(name)
        if Facet.IGNORED.of(name) in self._names:
            is_optimizer = Facet.LAYOUT.of(name) in self._names
            (state["state"] if is_optimizer else state).update(self.state(Facet.IGNORED.of(name)) or {})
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
        return {
            str(one).removeprefix(prefix): value for one, value in state.items() if str(one).startswith(prefix)
        } or None

    def _instance(self, saved: Instance, contents: Contents, name: str, path: Path) -> Any:
        cls = find_class(saved.cls) if self._allow_pickle else None
        if cls is not None:
            return refill(objects.allocate(cls), contents)
        return contents.attributes if contents.items is None else contents.items


def _is_set_with_links(value: Any) -> bool:
    return type(value) in (set, frozenset) and Link in map(type, value)
