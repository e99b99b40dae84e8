"""Modules as items. Their own `load_state_dict` half-loads, refuses resized tensors, and knows no attributes."""

from __future__ import annotations

import inspect
import logging
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from dualplane import _torch
from dualplane.codec import Placement, describe
from dualplane.ddp import has_comm_state, load_comm_state, read_comm_state
from dualplane.elastic.items import shards
from dualplane.elastic.items.extras.attributes import Attributes
from dualplane.elastic.items.extras.fields import stateful_attributes
from dualplane.elastic.items.extras.steps import Modes, are_all_used
from dualplane.elastic.items.kinds.base import Item, SavedItem, Watched
from dualplane.elastic.items.kinds.frozen import FrozenWeights
from dualplane.elastic.items.kinds.module_structure import (
    DeclaredModule,
    ModuleTree,
    is_reshaped,
    key_of,
    unwrap,
    without_wrappers,
)
from dualplane.elastic.items.kinds.optimizers import OPTIMIZERS_AND_SCHEDULERS
from dualplane.elastic.items.names import Extra
from dualplane.elastic.items.references.containers import ObjectsByPath, address_of
from dualplane.elastic.items.references.deduplication import Deduplicator
from dualplane.elastic.items.references.merging import can_overwrite
from dualplane.elastic.items.references.watch import Watch
from dualplane.errors import StateError, raise_if_interruption
from dualplane.memory.chunks import copy_across

_BUILTIN = frozenset(vars(nn.Module())) | _torch.MODULE_BOOKKEEPING

_log = logging.getLogger("dualplane")


class ModuleItem(Item):
    """A module, less its DDP and `torch.compile` wrappers at any depth, so that its keys do not depend on them."""

    kind = "module"
    load_order = 4

    def __init__(self, value: nn.Module, placement: Placement, *, trainable_only: bool = False) -> None:
        super().__init__(value, placement)
        self.frozen = FrozenWeights({}, {})
        self._is_trainable_only = trainable_only
        self._changed_attributes: set[tuple[str, str]] = set()  # As of the last `extras`.
        self._attribute_ids: dict[tuple[str, str], int] = {}  # Of their values.
        self._restless: set[str] = set()  # The modules whose attributes were assigned between the last two.
        self._tree = ModuleTree({}, {}, set())  # As of the last `read`, as are the next four.
        self._members: dict[str, Any] = {}
        self._keys: set[str] = set()
        self._ignored: dict[str, Any] = {}
        self._omitted: dict[str, Tensor] = {}  # The trained parameters that its state dict leaves out.
        self._declared_flags: dict[str, bool] = {}  # Each parameter's `requires_grad`.
        self._marked: list[str] = []  # The parameters that were declared with attributes of the program's.

    def declare(self, state: Any) -> None:
        whole = self.whole_state()
        self._declared = DeclaredModule(self._tree, whole)
        self._declared_flags = {key: one.requires_grad for key, one in self._tree.parameters.items()}
        self._marked = [key for key, one in self._tree.parameters.items() if _is_marked(one)]
        omitted = _left_out_of(whole, self._tree.buffers())
        self.attributes = Attributes(self.attribute_owners(), _BUILTIN, self._placement, omitted)
        self._modes = Modes(self._tree.modules)
        if self._is_trainable_only:
            self.frozen = FrozenWeights(whole, self._tree.parameters)

    def end_set_up(self) -> None:
        super().end_set_up()
        self._declared.end_set_up(self._tree)

    def held(self) -> dict[str, Any]:
        return {
            f".{path}{name}" if path else name: one
            for path, module in self._tree.modules.items()
            for name, one in stateful_attributes(module, skip=_BUILTIN).items()
        }

    def inner_items(self, state: Any) -> dict[str, Any]:
        """A larger module, or one that overlaps this one, is kept out of the tree on purpose."""
        own = self._tree.parameters.values()

        def is_left_out(held: Any) -> bool:
            if not isinstance(held, nn.Module):
                return isinstance(held, DataLoader) or not _gives_state(held)  # Asking would start a loader's workers.
            others = list(held.parameters())
            is_tied = not set(map(id, others)).isdisjoint(map(id, own))
            return is_tied or any(one.is_meta for one in others) or _size(others) > _size(own)

        return {name: one for name, one in self.held().items() if not is_left_out(one)}

    def holds_locally(self, inner: Any) -> bool:
        """Optimizers, schedulers and metrics are replicas, as the module is."""
        is_metric = isinstance(inner, nn.Module) and _size(inner.parameters()) == 0
        return not (isinstance(inner, OPTIMIZERS_AND_SCHEDULERS) or is_metric)

    def members(self) -> Mapping[str, Any]:
        return self._members

    def attribute_owners(self) -> Mapping[str, Any]:
        parameters = self._tree.parameters
        return self._tree.modules | {key: parameters[key] for key in self._marked if key in parameters}

    def targets(self, state: Any, found: ObjectsByPath, deduplicator: Deduplicator) -> ObjectsByPath:
        return self._buffers_by_path()

    def trainables(self, targets: ObjectsByPath) -> Mapping[str, Tensor]:
        return self._tree.parameters

    def ignored_parameters(self) -> list[Tensor]:
        return [self._tree.parameters[key] for key in self._tree.ignored if key in self._tree.parameters]

    def tensor_at(self, key: str) -> Any:
        """The live buffer of a key in the state dict, or a view of its parameter."""
        path, _, name = key.rpartition(".")
        tensor = getattr(self._tree.modules.get(path), name, None)
        return tensor.detach() if isinstance(tensor, nn.Parameter) else tensor

    def hides_gradients(self) -> bool:
        return shards.are_in_use() and bool(_torch.unreduced_gradients(self._tree.modules.values()))

    def look_at_frozen(self) -> None:
        """Once for each commit, after its capture."""
        self.frozen.look(self._tree.parameters, self._changed_attributes)

    def read(self) -> dict[str, Any]:
        state = self.whole_state()
        self._keys = set(state)
        omitted = _left_out_of(state, self._tree.parameters).items()
        self._omitted = {key: one for key, one in omitted if one.requires_grad or self._declared_flags.get(key)}
        for key in self.frozen.fingerprints:
            state.pop(key, None)
        self._ignored = {key: state.pop(key) for key in sorted(self._tree.ignored & state.keys())}
        for key in [key for key, value in state.items() if is_lazy(value)]:
            del state[key]
        return state

    def extras(self) -> dict[Extra, Any]:
        attributes = super().extras().get(Extra.ATTRIBUTES) or {}
        changed = attributes.get("changed", {}).items()
        ids = {(path, name): id(value) for path, own in changed for name, value in own.items()}
        self._restless = {key[0] for key, before in self._attribute_ids.items() if ids.get(key, before) != before}
        self._attribute_ids = ids
        self._changed_attributes = set(ids)
        declared = self._declared_flags
        parameters = self._tree.parameters.items()
        if flags := {key: one.requires_grad for key, one in parameters if one.requires_grad != declared.get(key)}:
            attributes["requires_grad"] = flags
        if modes := self._modes.read(self._tree.modules):
            attributes["modes"] = modes
        comm = {path: read_comm_state(module) for path, module in self._tree.modules.items()}
        return {
            Extra.PARAMETERS: {key: one.detach() for key, one in self._omitted.items()} or None,
            Extra.IGNORED: self._ignored or None,
            Extra.FROZEN: dict(self.frozen.fingerprints) if self._is_trainable_only else None,
            Extra.ATTRIBUTES: attributes or None,
            Extra.COMM: {path: one for path, one in comm.items() if one is not None} or None,
        }

    def signature(self) -> str:
        return self._declared.signature

    def require_restorable(self, deduplicator: Deduplicator) -> None:
        self._declared.require_unchanged(self._tree, self._keys)

    def watch(self, state: Any) -> Watched | None:
        """Of a module whose attributes change at every step, as a metric's do, only the tables are watched."""
        modules = self._tree.modules.values()
        if self._tree.ignored or not all(map(_saves_tables_alone, modules)):
            return None
        watch = Watch()
        restless = {id(one): one for path, one in self._tree.modules.items() if path in self._restless}
        watch.add_probe(operator.attrgetter("_restless"), [self])
        watch.add_probe(_tables_of, restless.values())
        watch.add_probe(_saves_tables_alone, [one for one in modules if id(one) in restless or _is_metric(one)])
        parameters = self._tree.parameters.values()
        buffers = [one for one in self._tree.buffers().values() if one is not None]
        if not all(map(watch.add_tensor, (*parameters, *buffers))):
            return None
        known = set(map(id, self._members.values()))
        owners = self.attribute_owners()
        for owner in owners.values():
            if id(owner) not in restless:
                watch.add_object(owner)
            for name, value in vars(owner).items():
                if name in _BUILTIN and isinstance(value, dict | set):
                    watch.add_table(value)
        sees_attributes = not restless and self.attributes is not None and self.attributes.watch(owners, watch, known)
        classes = set(map(type, modules))
        children = [child for module in modules for child in _torch.children(module).values() if child is not None]
        watch.add_probe(unwrap, [one for one in (self.value, *children) if id(one) not in known])
        watch.add_probe(_torch.saving_code, classes)
        watch.add_probe(_torch.class_version, classes)
        watch.add_probe(operator.attrgetter("requires_grad"), parameters)
        return Watched(watch, sees_attributes)

    def glance(self) -> Any:
        modules = self._tree.modules
        parameters = self._tree.parameters.values()
        if any(map(_torch.tensor_hooks, parameters)) or not are_all_used(parameters):
            return None
        return None if has_comm_state(modules.values()) else self._modes.read(modules)

    def borrowed(self) -> set[str]:
        return {f"value[{key!r}]" for key in self._tree.parameters}

    def sharded_like(self, state: Any, layout: Any) -> Any:
        """A weight that is frozen here may have been saved."""
        return {key: one for key, one in self.whole_state().items() if key in state and not is_lazy(one)}

    def to_user(self, saved: SavedItem) -> Any:
        changed = saved.extra(Extra.ATTRIBUTES).get("changed", {})
        saved.state.update(saved.extra(Extra.IGNORED))
        saved.state.update({key_of(path, name): one for path in changed for name, one in changed[path].items()})
        return saved.state

    def from_user(self, saved: SavedItem) -> None:
        if isinstance(saved.state, Mapping):
            saved.state = dict(saved.state)
            changed: dict[str, dict[str, Any]] = {}
            for key in saved.state.keys() - self.whole_state().keys() - self._tree.buffers().keys():
                bracket = "[" if key.endswith("]") else ""
                path, _, name = key.rpartition("." + bracket)
                changed.setdefault(path, {})[bracket + name] = saved.state.pop(key)
            saved.extras[Extra.ATTRIBUTES] = {**saved.extra(Extra.ATTRIBUTES), "changed": changed}

    def check(self, saved: SavedItem) -> None:
        if not isinstance(saved.state, Mapping):
            raise StateError(f"its saved state is {describe(saved.state)}, not a state dict")
        frozen = saved.extra(Extra.FROZEN)
        own = {key: one for key, one in self.whole_state().items() if key not in frozen}
        self._declared.require_fit(self._tree, own, {**saved.state, **saved.extra(Extra.IGNORED)}, saved.signature)

    def load_may_fail(self) -> bool:
        """Entries that are neither parameters nor buffers go through the module's own code."""
        return bool(self.whole_state().keys() - self._tree.parameters.keys() - self._tree.buffers().keys())

    def drop_step(self) -> None:
        self.value.zero_grad(set_to_none=True)
        for holder, name in _torch.unreduced_gradients(self.value.modules()):
            setattr(holder, name, None)

    def load(self, saved: SavedItem) -> None:
        state = saved.state
        state.update(saved.extra(Extra.IGNORED))
        self._declared.return_to_lazy(state)
        own = self.whole_state()
        self._resize_parameters(state)
        self._place_buffers(saved, own)
        state.update({key: own[key] for key in self._declared.lazy_keys - state.keys()})
        before = {id(one): address_of(one) for one in self._tree.parameters.values()}
        frozen = {key: own[key] for key in saved.extra(Extra.FROZEN)}
        is_partial = bool(frozen or _left_out_of(own, self._tree.parameters | self._tree.buffers()))
        with without_wrappers(self.value) as module:
            is_lenient = is_partial and "strict" in inspect.signature(module.load_state_dict).parameters
            if not is_lenient:
                state.update(frozen)
            module.load_state_dict(state, **({"strict": False} if is_lenient else {}))
        for key, value in saved.extra(Extra.PARAMETERS).items():
            if can_overwrite(self.tensor_at(key), value):
                copy_across(self.tensor_at(key), value)
        borrowed = {address_of(state.get(key)) for key in self._tree.parameters} - {0}
        for parameter in module.parameters():
            if before.get(id(parameter)) != address_of(parameter) in borrowed:  # Its own code has adopted the tensor.
                parameter.data = parameter.data.clone()
        buffers = self._buffers_by_path()
        saved.merger.protect([*module.parameters(), *(one for path, one in buffers.items() if path[0] in own)])
        saved.targets.update(buffers)

    def finish(self, saved: SavedItem) -> None:
        if saved.is_start:
            return
        attributes = saved.extra(Extra.ATTRIBUTES)
        flags = self._declared_flags | attributes.get("requires_grad", {})
        for key, parameter in self._tree.parameters.items():
            if parameter.requires_grad != flags.get(key, parameter.requires_grad):
                parameter.requires_grad = flags[key]
        super().finish(saved)
        self.frozen.resume(saved.extras.get(Extra.FROZEN), self._tree.parameters)
        self._modes.load(self._tree.modules, attributes.get("modes", {}))
        for path, module in self._tree.modules.items():
            load_comm_state(module, saved.extra(Extra.COMM).get(path))

    def whole_state(self) -> dict[str, Any]:
        """Also renews the tree. The state dict comes first, since FSDP puts its sharded parameters back for it."""
        with without_wrappers(self.value) as module:
            state = module.state_dict()
            self._tree = ModuleTree.of(module)
        self._members = {**self._tree.modules, **self._tree.parameters}
        return state

    def _buffers_by_path(self) -> ObjectsByPath:
        return {(key,): buffer for key, buffer in self._tree.buffers().items() if buffer is not None}

    def _resize_parameters(self, state: Mapping[str, Any]) -> None:
        for key, parameter in self._tree.parameters.items():
            if key in state and is_reshaped(parameter, state[key]) and type(parameter) is nn.Parameter:
                parameter.grad = None
                parameter.data = parameter.new_empty(state[key].shape, dtype=state[key].dtype)

    def _place_buffers(self, saved: SavedItem, own: Mapping[str, Any]) -> None:
        """Put back the buffers that the module had at the commit, to load into. A later one may be a caller's input."""
        sources: dict[int, Tensor] = {}  # Two names for one tensor may need two values.
        gained = dict.fromkeys(key for key in saved.state if key not in own)
        for key, old in (gained | self._tree.buffers()).items():
            path, _, name = key.rpartition(".")
            new = saved.state.get(key)
            if isinstance(new, Tensor):
                target = saved.targets.get((key,))
                can_take = is_lazy(target) or can_overwrite(target, new)
                if not can_take or sources.setdefault(id(target), new) is not new:
                    target = new.to(old.device) if old is not None and new.is_cpu else new
                _torch.buffer_table(self._tree.modules[path])[name] = target
            elif key in own and key not in saved.state and key not in self._declared.lazy_keys:
                _torch.buffer_table(self._tree.modules[path])[name] = None
                if key not in self._declared.buffers:
                    delattr(self._tree.modules[path], name)


def _left_out_of(state: Mapping[str, Any], tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    """Those that a module's own code keeps from its state dict, and has not just renamed."""
    unnamed = {key: one for key, one in tensors.items() if key not in state}
    addresses = set(map(address_of, state.values())) | {0} if unnamed else ()
    return {key: one for key, one in unnamed.items() if one is not None and address_of(one) not in addresses}


def _is_metric(module: nn.Module) -> bool:
    return type(module).state_dict.__module__ == "torchmetrics.metric"


def _saves_tables_alone(module: nn.Module) -> bool:
    """A metric's own `state_dict` adds nothing, unless its states have been made persistent."""
    return not module.state_dict() if _is_metric(module) else _torch.saves_as_torch_does(module)


def _tables_of(module: nn.Module) -> list[Any]:
    """Its class, and which objects its tables are."""
    return [type(module), *(id(one) for name, one in vars(module).items() if name in _BUILTIN and name != "training")]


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
