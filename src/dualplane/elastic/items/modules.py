"""Modules as items. Their own `load_state_dict` half-loads, refuses resized tensors, and knows no attributes."""

from __future__ import annotations

import contextlib
import inspect
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import xxhash
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from dualplane import _torch
from dualplane.codec import Placement, describe, is_user_module
from dualplane.ddp import load_comm_state, read_comm_state
from dualplane.elastic.items import shards
from dualplane.elastic.items.attributes import Attributes
from dualplane.elastic.items.kinds import STEPPERS, Facet, Item, Saved, stateful_attributes
from dualplane.elastic.items.merging import can_overwrite
from dualplane.elastic.items.modes import Modes
from dualplane.elastic.items.packing import Homes, Packer, Places, address_of
from dualplane.errors import StateError, raise_if_interruption

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_BUILTIN = frozenset(vars(nn.Module())) | _torch.MODULE_BOOKKEEPING

_log = logging.getLogger("dualplane")


class _Tree(NamedTuple):
    """A module's parts at one moment, by their names without wrappers."""

    owners: dict[str, nn.Module]
    parameters: dict[str, nn.Parameter]
    ignored: set[str]  # By DDP.


class ModuleItem(Item):
    """A module, less its DDP and `torch.compile` wrappers at any depth, so that its keys do not depend on them."""

    kind = "module"
    load_order = 4

    def __init__(self, value: nn.Module, placement: Placement) -> None:
        super().__init__(value, placement)
        self._tree = _Tree({}, {}, set())  # As of the last `read`.
        self._ignored: dict[str, Any] = {}
        self._omitted: dict[str, Tensor] = {}  # The trained parameters that its state dict leaves out.
        self._trained_at_first: dict[str, bool] = {}
        self._keys: set[str] = set()
        self._classes: dict[str, tuple[type, ...]] | None = None  # What each submodule may be, once set up.
        self._hooks: int | None = None  # How many it had then. None once a gain has been logged.
        self._marked: list[str] = []  # The parameters that were declared with attributes of the program's.

    def declare(self, state: Any) -> None:
        whole = self._state_dict()
        buffers = self._buffers()
        self._declared_owners = set(self._tree.owners)
        self._declared_ties = _count_ties(self._tree)
        self._declared_keys = set(whole)
        self._declared_buffers = set(buffers)
        self._unset_at_first = {key for key, buffer in buffers.items() if buffer is None}
        self._lazy = {key: _torch.LazyStart(owner) for key, owner in self._tree.owners.items() if _is_lazy(owner)}
        self._lazy_keys = {key for key, value in whole.items() if is_lazy(value)}
        self._trained_at_first = {key: one.requires_grad for key, one in self._tree.parameters.items()}
        self._marked = [key for key, one in self._tree.parameters.items() if _is_marked(one)]
        omitted = _left_out_of(whole, buffers)
        self.attributes = Attributes(self.owners(), _BUILTIN, self._placement, omitted)
        self._modes = Modes(self._tree.owners)
        build = sorted((key, describe(one)) for key, one in self._tree.parameters.items() if key not in self._ignored)
        self._build = xxhash.xxh3_64_hexdigest(repr(build).encode())

    def end_set_up(self) -> None:
        super().end_set_up()
        self._hooks = self._count_hooks()
        owners = self._tree.owners.items()
        self._classes = {path: (type(one), getattr(one, "cls_to_become", type(one))) for path, one in owners}

    def read(self) -> dict[str, Any]:
        state = self._state_dict()
        self._keys = set(state)
        omitted = _left_out_of(state, self._tree.parameters).items()
        self._omitted = {key: one for key, one in omitted if one.requires_grad or self._trained_at_first.get(key)}
        self._ignored = {key: state.pop(key) for key in sorted(self._tree.ignored & self._keys)}
        for key in [key for key, value in state.items() if is_lazy(value)]:
            del state[key]
        return state

    def held(self) -> dict[str, Any]:
        return {
            f"{'.' * bool(path)}{path}{name}": one
            for path, owner in self._tree.owners.items()
            for name, one in stateful_attributes(owner, skip=_BUILTIN).items()
        }

    def inner(self, state: Any) -> dict[str, Any]:
        """A larger module, or one that overlaps this one, is kept out of the tree on purpose."""
        own = self._tree.parameters.values()

        def is_left_out(held: Any) -> bool:
            if not isinstance(held, nn.Module):
                return isinstance(held, DataLoader) or not _gives_state(held)  # Asking would start a loader's workers.
            others = list(held.parameters())
            is_tied = not set(map(id, others)).isdisjoint(map(id, own))
            return is_tied or any(one.is_meta for one in others) or _size(others) > _size(own)

        return {name: one for name, one in self.held().items() if not is_left_out(one)}

    def keeps_apart(self, inner: Any) -> bool:
        """Optimizers, schedulers and metrics are replicas, as the module is."""
        return not isinstance(inner, STEPPERS) and (not isinstance(inner, nn.Module) or _size(inner.parameters()) > 0)

    def members(self) -> Mapping[str, Any]:
        return {**self._tree.owners, **self._tree.parameters}

    def owners(self) -> Mapping[str, Any]:
        parameters = self._tree.parameters
        return self._tree.owners | {key: parameters[key] for key in self._marked if key in parameters}

    def tensor_at(self, key: str) -> Any:
        """The live buffer of a key in the state dict, or a view of its parameter."""
        path, _, name = key.rpartition(".")
        tensor = getattr(self._tree.owners.get(path), name, None)
        return tensor.detach() if isinstance(tensor, nn.Parameter) else tensor

    def trainables(self, places: Places) -> Mapping[str, Tensor]:
        return self._tree.parameters

    def ignored_parameters(self) -> list[Tensor]:
        return [self._tree.parameters[key] for key in self._tree.ignored if key in self._tree.parameters]

    def facets(self) -> dict[Facet, Any]:
        attributes = super().facets().get(Facet.ATTRIBUTES) or {}
        at_first = self._trained_at_first
        parameters = self._tree.parameters.items()
        if flags := {key: one.requires_grad for key, one in parameters if one.requires_grad != at_first.get(key)}:
            attributes["requires_grad"] = flags
        if modes := self._modes.read(self._tree.owners):
            attributes["modes"] = modes
        comm = {path: one for path, owner in self._tree.owners.items() if (one := read_comm_state(owner)) is not None}
        return {
            Facet.PARAMETERS: {key: one.detach() for key, one in self._omitted.items()} or None,
            Facet.IGNORED: self._ignored or None,
            Facet.ATTRIBUTES: attributes or None,
            Facet.COMM: comm or None,
        }

    def places(self, state: Any, found: Places, packer: Packer) -> Places:
        return self._buffer_places()

    def fit(self) -> str:
        """A restart that builds the module alike may be given what the run has since made of it."""
        return self._build

    def require_restorable(self, state: Any, packer: Packer) -> None:
        problems = []
        if self._keys != self._declared_keys:
            buffers = {key for key in self._buffers() if key.rpartition(".")[0] in self._declared_owners}
            problems += [f"it has gained {key!r}" for key in sorted(self._keys - self._declared_keys - buffers)]
            lost = self._declared_keys - self._keys - self._declared_buffers
            problems += [f"it has lost {key!r}" for key in sorted(lost)]
        if not problems and self._classes is not None:
            owners = self._tree.owners
            odd = [
                path
                for path, one in owners.items()
                if type(one) not in self._classes.get(path, ()) and path not in self._lazy
            ]
            problems += [
                f"its submodule {path!r} has changed" for path in (*odd, *(self._classes.keys() - owners.keys()))
            ]
        if not problems and _count_ties(self._tree) != self._declared_ties:
            problems.append("its parameters have been tied or untied")
        if problems:
            raise StateError(
                f"{_some(problems)} since the run began, so a restart would build another module. Build it "
                "whole before sync(): a part can stay frozen, and prune.identity makes room for pruning. Or give the "
                "changed module a new State, with a directory of its own."
            )
        if self._hooks is not None and self._count_hooks() > self._hooks:
            self._hooks = None
            _log.warning(
                "A %s has gained a hook since the first commit, and a resume will lack it. If it changes what is "
                "computed, register it before sync(), and turn it on by an attribute.",
                type(self._tree.owners[""]).__name__,
            )

    def check(self, saved: Saved) -> None:
        if not isinstance(saved.state, Mapping):
            raise StateError(f"its saved state is {describe(saved.state)}, not a state dict")
        state = {**saved.state, **(saved.facets.get(Facet.IGNORED) or {})}
        own = self._state_dict()
        buffers = self._buffers()
        is_built_alike = saved.fit == self._build
        optional = self._unset_at_first | self._lazy_keys | (buffers.keys() if is_built_alike else set())
        problems = [f"{key!r} was not saved" for key in own if key not in state and key not in optional]
        for key, value in state.items():
            is_new_buffer = is_built_alike and key.rpartition(".")[0] in self._tree.owners
            if key not in own and key not in buffers and not is_new_buffer:
                problems.append(f"{key!r} is not in the module")
            elif key in own and key in self._tree.parameters and _is_reshaped(own[key], value):
                misfit = f"{key!r} was saved as {describe(value)}, and is {describe(own[key])}"
                problems += [] if is_built_alike and not shards.is_dtensor(own[key]) else [misfit]
        if problems:
            raise StateError(_some(problems))

    def may_refuse(self) -> bool:
        """Entries that are neither parameters nor buffers go through the module's own code."""
        return bool(self._state_dict().keys() - self._tree.parameters.keys() - self._buffers().keys())

    def borrowed(self) -> set[str]:
        return {f"value[{key!r}]" for key in self._tree.parameters}

    def load(self, saved: Saved) -> None:
        state = saved.state
        state.update(saved.facets.get(Facet.IGNORED) or {})
        self._return_to_lazy(state)
        own = self._state_dict()
        self._fit_parameters(state)
        self._fit_buffers(state, own, saved.homes_of())
        state.update({key: own[key] for key in self._lazy_keys - state.keys()})
        before = {id(one): address_of(one) for one in self._tree.parameters.values()}
        is_partial = bool(_left_out_of(own, self._tree.parameters | self._buffers()))
        with _bare(self.value) as module:
            is_lenient = is_partial and "strict" in inspect.signature(module.load_state_dict).parameters
            module.load_state_dict(state, **({"strict": False} if is_lenient else {}))
        for key, value in (saved.facets.get(Facet.PARAMETERS) or {}).items():
            if can_overwrite(live := self.tensor_at(key), value):
                _torch.copy_across(live, value)
        borrowed = {address_of(state.get(key)) for key in self._tree.parameters} - {0}
        for parameter in module.parameters():
            if before.get(id(parameter)) != address_of(parameter) in borrowed:  # Its own code has adopted the tensor.
                parameter.data = parameter.data.clone()
        places = self._buffer_places()
        saved.merger.protect([*module.parameters(), *(one for path, one in places.items() if path[0] in own)])
        saved.homes_of().update(places)

    def finish(self, saved: Saved) -> None:
        if saved.is_start:
            return
        attributes = saved.facets.get(Facet.ATTRIBUTES) or {}
        flags = self._trained_at_first | attributes.get("requires_grad", {})
        for key, parameter in self._tree.parameters.items():
            if parameter.requires_grad != flags.get(key, parameter.requires_grad):
                parameter.requires_grad = flags[key]
        super().finish(saved)
        self._modes.load(self._tree.owners, attributes.get("modes", {}))
        for path, owner in self._tree.owners.items():
            load_comm_state(owner, (saved.facets.get(Facet.COMM) or {}).get(path))

    def drop_step(self) -> None:
        self.value.zero_grad(set_to_none=True)
        for holder, name in _torch.unreduced_gradients(self.value.modules()):
            setattr(holder, name, None)

    def hides_gradients(self) -> bool:
        return shards.are_in_use() and bool(_torch.unreduced_gradients(self._tree.owners.values()))

    def to_user(self, saved: Saved) -> Any:
        changed = (saved.facets.get(Facet.ATTRIBUTES) or {}).get("changed", {})
        saved.state.update(saved.facets.get(Facet.IGNORED) or {})
        saved.state.update({_key(path, name): one for path in changed for name, one in changed[path].items()})
        return saved.state

    def from_user(self, saved: Saved) -> None:
        if isinstance(saved.state, Mapping):
            saved.state = dict(saved.state)
            changed: dict[str, dict[str, Any]] = {}
            for key in saved.state.keys() - self._state_dict().keys() - self._buffers().keys():
                path, _, name = key.rpartition(".[" if key.endswith("]") else ".")
                changed.setdefault(path, {})["[" * key.endswith("]") + name] = saved.state.pop(key)
            saved.facets[Facet.ATTRIBUTES] = {**(saved.facets.get(Facet.ATTRIBUTES) or {}), "changed": changed}

    def _state_dict(self) -> dict[str, Any]:
        """The state dict comes first, since FSDP puts its sharded parameters back for it."""
        with _bare(self.value) as module:
            state = module.state_dict()
            owners = dict(module.named_modules(remove_duplicate=False))
        parameters = {
            _key(path, name): one for path, owner in owners.items() for name, one in _torch.own_parameters(owner)
        }
        ignored = {_key(path, name) for path, owner in owners.items() for name in _torch.ignored_by_ddp(owner)}
        self._tree = _Tree(owners, parameters, ignored)
        return state

    def _count_hooks(self) -> int:
        """Those of the program's own. A library sets its hooks again when it needs them."""
        hooks = _torch.hooks_of(self._tree.owners.values(), self._tree.parameters.values())
        inner = (getattr(hook, "func", hook) for hook in hooks)
        return sum(is_user_module(sys.modules.get(getattr(hook, "__module__", ""))) for hook in inner)

    def _return_to_lazy(self, state: Mapping[str, Any]) -> None:
        unsaved = {key.rpartition(".")[0] for key in self._lazy_keys - state.keys()}
        for path in unsaved & self._lazy.keys():
            self._lazy[path].restore()

    def _fit_parameters(self, state: Mapping[str, Any]) -> None:
        for key, parameter in self._tree.parameters.items():
            if key in state and _is_reshaped(parameter, state[key]) and type(parameter) is nn.Parameter:
                parameter.grad = None
                parameter.data = parameter.new_empty(state[key].shape, dtype=state[key].dtype)

    def _fit_buffers(self, state: Mapping[str, Any], own: Mapping[str, Any], homes: Homes) -> None:
        """Write into the buffers that the module had at the commit. A later one may be the caller's input."""
        sources: dict[int, Tensor] = {}  # Two names for one tensor may need two values.
        gained = dict.fromkeys(key for key in state if key not in own)
        for key, old in (gained | self._buffers()).items():
            new = state.get(key)
            if isinstance(new, Tensor):
                home = homes.get((key,))
                if (
                    home is not None
                    and (is_lazy(home) or can_overwrite(home, new))
                    and sources.setdefault(id(home), new) is new
                ):
                    self._assign(key, home)
                else:
                    self._assign(key, new.to(old.device) if old is not None and new.is_cpu else new)
            elif key in own and key not in state and key not in self._lazy_keys:
                self._assign(key, None)
                if key not in self._declared_buffers:
                    path, _, name = key.rpartition(".")
                    delattr(self._tree.owners[path], name)

    def _buffers(self) -> dict[str, Tensor | None]:
        return _torch.persistent_buffers({_key(path, ""): owner for path, owner in self._tree.owners.items()})

    def _buffer_places(self) -> Places:
        return {(key,): buffer for key, buffer in self._buffers().items() if buffer is not None}

    def _assign(self, key: str, buffer: Tensor | None) -> None:
        path, _, name = key.rpartition(".")
        _torch.set_persistent_buffer(self._tree.owners[path], name, buffer)


@contextlib.contextmanager
def _bare(root: nn.Module) -> Iterator[nn.Module]:
    """Take the wrappers out of a module's tree for a while. Renaming keys would miss those that hooks rename."""
    module = _unwrap(root)
    taken, parents, seen = [], [module], {id(module)}
    try:
        for children in map(_torch.children, parents):
            for name, child in children.items():
                if child is None:
                    continue
                if (inner := _unwrap(child)) is not child:
                    taken.append((children, name, child))
                    children[name] = inner
                if id(inner) not in seen:
                    seen.add(id(inner))
                    parents.append(inner)
        yield module
    finally:
        for children, name, wrapper in taken:
            children[name] = wrapper


def _unwrap(module: nn.Module) -> nn.Module:
    while True:
        inner = _torch.uncompiled(module)
        if isinstance(inner, _PARALLEL):
            inner = inner.module
        if inner is module:
            return module
        module = inner


def _key(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _left_out_of(state: Mapping[str, Any], tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    """Those that a module's own code keeps from its state dict, and has not just renamed."""
    unnamed = {key: one for key, one in tensors.items() if key not in state}
    addresses = set(map(address_of, state.values())) | {0} if unnamed else ()
    return {key: one for key, one in unnamed.items() if one is not None and address_of(one) not in addresses}


def _gives_state(held: Any) -> bool:
    """A base class may declare `state_dict` and leave it unwritten."""
    try:
        held.state_dict()
    except Exception as error:
        raise_if_interruption(error)
        _log.warning("A module's %s is not saved, since its state_dict() raised %r.", type(held).__name__, error)
        return False
    return True


def _size(parameters: Iterable[Tensor]) -> int:
    return sum(one.numel() for one in parameters if not is_lazy(one))


def _is_marked(parameter: Tensor) -> bool:
    """Libraries keep their own notes on a parameter in subclasses, or under private names."""
    return type(parameter) is nn.Parameter and any(not name.startswith("_") for name in vars(parameter))


def _is_lazy(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params()


def _is_reshaped(live: Any, saved: Any) -> bool:
    return not is_lazy(live) and describe(saved) != describe(live)


def _count_ties(tree: _Tree) -> int:
    return len(tree.parameters) - len(set(map(id, tree.parameters.values())))


def _some(problems: list[str]) -> str:
    return "; ".join(problems[:4]) + (f"; and {len(problems) - 4} more" if len(problems) > 4 else "")
