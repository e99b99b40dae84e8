"""Optimizers as items. Their own `load_state_dict` goes by position, casts state, and replaces groups."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from dualplane import _torch
from dualplane.codec import Placement
from dualplane.elastic.items.extras.attributes import Attributes
from dualplane.elastic.items.extras.fields import stateful_attributes
from dualplane.elastic.items.kinds.base import Item, SavedItem, Watched
from dualplane.elastic.items.names import Extra
from dualplane.elastic.items.references.containers import Contents, ObjectsByPath, refill
from dualplane.elastic.items.references.deduplication import Deduplicator, objects_in
from dualplane.elastic.items.references.merging import Merger, RestoreTargets, can_overwrite
from dualplane.elastic.items.references.watch import Watch
from dualplane.elastic.items.shards import is_dtensor
from dualplane.errors import StateError
from dualplane.memory.chunks import copy_across

Groups = list[list[Tensor]]

OPTIMIZERS_AND_SCHEDULERS = (Optimizer, torch.optim.lr_scheduler.LRScheduler)
OPTIMIZER_ATTRIBUTES = _torch.OPTIMIZER_BOOKKEEPING | {"state", "param_groups", "step"}  # Not to keep.


class OptimizerItem(Item):
    """An optimizer, whose state follows each parameter wherever the parameter now stands."""

    kind = "optimizer"

    def __init__(self, value: Optimizer, placement: Placement) -> None:
        super().__init__(value, placement)
        self.load_order = 2 if _wrapped_by(value) else 3  # A wrapper's code may load those inside it, and less well.
        self.ignored: Collection[int] = ()  # The ids of the parameters that DDP ignores.
        self._ignored_entries: dict[Any, Any] = {}  # Their state, as of the last `read`.
        self._orphans: dict[str, Tensor] = {}  # The declared parameters that no other item holds.
        self._declared_groups = ""

    def declare(self, state: Any) -> None:
        """A wrapper's state dict may be the inner optimizer's, and leave its own `state` out."""
        self._orphans = {}
        inner = _wrapped_by(self.value)
        is_delegating = inner and type(self.value).state_dict is not Optimizer.state_dict
        has_own_state = is_delegating and all(one.state is not self.value.state for one in inner)
        builtin = OPTIMIZER_ATTRIBUTES - {"state"} if has_own_state else OPTIMIZER_ATTRIBUTES
        self.attributes = Attributes({"": self.value}, builtin, self._placement)

    def declare_groups(self, deduplicator: Deduplicator, name: str) -> None:
        """Note the groups that a restart will make, once the other items have been declared."""
        self._orphans = {str(at): one for at, one in enumerate(self.parameters()) if not deduplicator.can_link(one)}
        groups = _groups_of(self.value)
        links, _ = deduplicator.add(name, [list(filter(deduplicator.can_link, group)) for group in groups])
        described = [(sorted(map(repr, own)), len(group)) for own, group in zip(links, groups, strict=True)]
        self._declared_groups = xxhash.xxh3_64_hexdigest(repr(sorted(described)).encode())

    def inner_items(self, state: Any) -> dict[str, Any]:
        return {path: one for path, one in self.held().items() if isinstance(one, OPTIMIZERS_AND_SCHEDULERS)}

    def members(self) -> Mapping[str, Any]:
        return self._orphans

    def targets(self, state: Any, found: ObjectsByPath, deduplicator: Deduplicator) -> ObjectsByPath:
        """What it holds itself. A state dict has copies of its groups, and its own code may copy more."""
        if type(self.value).state_dict is not Optimizer.state_dict:
            live = set(map(id, objects_in([*self.value.state.values(), self.value.param_groups]).values()))
            return {path: one for path, one in found.items() if id(one) in live}
        return _without_copies(found)

    def trainables(self, targets: ObjectsByPath) -> Mapping[str, Tensor]:
        return self._orphans

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.value.param_groups for parameter in group["params"]]

    def read(self) -> Any:
        """Entries go in their parameters' order. The order in which they were made may differ by rank."""
        state = self.value.state_dict()
        entries = _entries(state)
        self._ignored_entries = {}
        if entries is None:
            return state
        ignored = {key for key, one in _keyed(self.value, state) if id(one) in self.ignored} if self.ignored else set()
        keys = sorted(entries) if all(type(key) is int for key in entries) else list(entries)
        self._ignored_entries = {key: entries[key] for key in keys if key in ignored}
        return {**state, "state": {key: entries[key] for key in keys if key not in ignored}}

    def extras(self) -> dict[Extra, Any]:
        return {
            Extra.LAYOUT: {"declared": self._declared_groups, "groups": _groups_of(self.value)},
            Extra.PARAMETERS: {at: one.detach() for at, one in self._orphans.items() if not is_lazy(one)} or None,
            Extra.IGNORED: self._ignored_entries or None,
            **super().extras(),
        }

    def signature(self) -> str:
        parameters = self.parameters()
        text = f"{type(self.value).__name__} over groups of {list(map(len, _groups_of(self.value)))} parameters"
        if any(map(is_lazy, parameters)):
            return text
        return f"{text} (shapes {xxhash.xxh32_hexdigest(repr([tuple(one.shape) for one in parameters]).encode())})"

    def require_restorable(self, deduplicator: Deduplicator) -> None:
        for number, group in enumerate(self.value.param_groups):
            for at, one in enumerate(group["params"]):
                if not deduplicator.can_link(one):
                    raise StateError(
                        f"parameter {at} of its group {number} belongs to no item, and was not there at the State's "
                        "first call, so a restart could not find it. Make it before sync(), or keep it in an item."
                    )

    def watch(self, state: Any) -> Watched | None:
        optimizer = self.value
        fields = vars(optimizer)
        is_own = optimizer.state is fields.get("state") and optimizer.param_groups is fields.get("param_groups")
        parameters = self.parameters()
        if self.ignored or not (is_own and _torch.saves_as_torch_does(optimizer)) or any(map(is_lazy, parameters)):
            return None
        watch = Watch()
        watch.add_object(optimizer)
        watch.add_table(optimizer.state)
        watch.add_table(optimizer.param_groups)
        values = list(optimizer.state.values())
        settings = list(zip(optimizer.param_groups, state["param_groups"], strict=True))
        for group in optimizer.param_groups:
            watch.add_table(group, keys_only=True)
            watch.add_table(group["params"])
            values += [value for name, value in group.items() if name != "params"]
        if not all(watch.add_value(value, tensors=True) for value in values):
            return None
        has_slots = any(vars(cls).get("__slots__") for cls in type(optimizer).__mro__)
        sees_attributes = not (self._orphans or has_slots)
        for name, value in fields.items():
            if name not in OPTIMIZER_ATTRIBUTES:
                sees_attributes &= watch.add_value(value)
            elif name in _torch.OPTIMIZER_BOOKKEEPING and isinstance(value, dict):
                watch.add_table(value)
        watch.add_probe(_torch.saving_code, [type(optimizer)])
        watch.add_probe(operator.attrgetter("shape"), parameters)
        return Watched(watch, sees_attributes, settings)

    def glance(self) -> Any:
        return ()

    def sharded_like(self, state: Any, layout: Any) -> Any:
        """A new optimizer has no state to go by, but each tensor of it is sharded like its parameter."""
        entries = _entries(state) or {}
        keyed = _keyed(self.value, state, layout)
        return {"state": {key: dict.fromkeys(entries[key], one) for key, one in keyed if key in entries}}

    def to_user(self, saved: SavedItem) -> Any:
        if ignored := saved.extra(Extra.IGNORED):
            return {**saved.state, "state": {**saved.state["state"], **ignored}}
        return saved.state

    def check(self, saved: SavedItem) -> None:
        layout = saved.extra(Extra.LAYOUT)
        groups = _groups_of(self.value)
        is_same_class = saved.signature.partition(" ")[0] == type(self.value).__name__
        has_grown = layout and list(map(len, layout["groups"])) != list(map(len, groups))
        is_by_position = (not layout or self._orphans) and not has_grown
        if not is_same_class or (is_by_position and not saved.signature.startswith(self.signature())):
            super().check(saved)
        if layout and layout["declared"] != self._declared_groups and _sets(layout["groups"]) != _sets(groups):
            raise StateError(
                f"it was saved from {saved.signature}, and is now made over other parameters or groups: "
                f"{self.signature()}. Make it as the saved run did, or give it another name and call "
                "sync(strict=False) to start it afresh."
            )

    def load_may_fail(self) -> bool:
        return not type(self.value).__module__.startswith("torch.optim")

    def prepare(self, saved: SavedItem) -> None:
        """Put the groups as they were saved, and note the objects that loading would replace."""
        self._former = list(zip(self.value.param_groups, _groups_of(self.value), strict=True))
        if layout := saved.extra(Extra.LAYOUT):
            _arrange_groups(self.value, layout["groups"])
        self._note_containers()

    def unprepare(self) -> None:
        self.restore_containers(Merger())
        for group, parameters in self._former:
            group["params"][:] = parameters
        self.value.param_groups[:] = [group for group, _ in self._former]
        self._note_containers()

    def drop_step(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def load(self, saved: SavedItem) -> None:
        with _without_casting(self.value):
            self.value.load_state_dict(self.to_user(saved))
        _torch.mark_stepped(self.value)
        if saved.lacks_items:  # A new scheduler has put its settings in the groups.
            for group, former in zip(self.value.param_groups, self._group_dicts.values(), strict=False):
                group.update({name: one for name, one in former.items() if name not in group})
        self.restore_containers(saved.merger)

    def restore_containers(self, merger: Merger) -> None:
        """Move the loaded groups and state into the objects that were there before."""
        optimizer = self.value
        groups, state = self._containers
        merger.protect(map(merger.mark_live, self.parameters()))
        loaded = {key: merger.merge(entries) for key, entries in optimizer.state.items()}
        targets = RestoreTargets(self._group_dicts)
        groups[:] = [merger.merge(group, targets, (number,)) for number, group in enumerate(optimizer.param_groups)]
        merger.release(self._group_dicts.values())
        state.clear()
        state.update(loaded)
        for name, container in (("param_groups", groups), ("state", state)):
            if name in vars(optimizer):
                vars(optimizer)[name] = container

    def finish(self, saved: SavedItem) -> None:
        for at, value in saved.extra(Extra.PARAMETERS).items():
            if can_overwrite(self._orphans.get(at), value):
                copy_across(self._orphans[at], value)
        entries = {at: self.value.state[one] for at, one in enumerate(self.parameters()) if one in self.value.state}
        saved.targets.update(_without_copies(objects_in({"state": entries, "param_groups": self.value.param_groups})))
        super().finish(saved)

    def set_number(self, path: str, value: float) -> None:
        """Set a setting of a group or an entry of the state, if that path of its state dict leads to one."""
        holders = {f"value['param_groups'][{at}]": group for at, group in enumerate(self.value.param_groups)}
        holders |= {f"value['state'][{at}]": self.value.state.get(one, {}) for at, one in enumerate(self.parameters())}
        holder = holders.get(path.rpartition("[")[0], {})
        holder.update({name: value for name in holder if path.endswith(f"[{name!r}]")})

    def _note_containers(self) -> None:
        self._containers = self.value.param_groups, self.value.state
        self._group_dicts: ObjectsByPath = {(number,): group for number, group in enumerate(self.value.param_groups)}


class PartitionedItem(OptimizerItem):
    """An optimizer with no state dict to give, as ZeRO's, since on each rank an inner one steps a share of it.

    Each rank saves its share, and takes from all of them whatever it steps at the restore.
    """

    def declare(self, state: Any) -> None:
        super().declare(state)
        self._group_count = len(self.value.param_groups)

    def inner_items(self, state: Any) -> dict[str, Any]:
        return {}

    def read(self) -> Any:
        held = {id(key): entries for inner in _wrapped_by(self.value) for key, entries in inner.state.items()}
        state = {at: held[id(one)] for at, one in enumerate(self.parameters()) if id(one) in held}
        return {"state": state, "param_groups": Optimizer.state_dict(self.value)["param_groups"]}

    def extras(self) -> dict[Extra, Any]:
        return {Extra.LAYOUT: super().extras()[Extra.LAYOUT]}

    def require_restorable(self, deduplicator: Deduplicator) -> None:
        super().require_restorable(deduplicator)
        if len(self.value.param_groups) != self._group_count:
            raise StateError("it has gained a group, which a restart could not share out. Add it before sync().")

    def watch(self, state: Any) -> None:
        """Its state is the inner optimizers'."""

    def share_of(self, state: Any, layout: Mapping[str, Any] | None) -> Any:
        """The part of all ranks' state that this rank steps."""
        own = {id(one) for inner in _wrapped_by(self.value) for group in _groups_of(inner) for one in group}
        keys = [key for key, one in _keyed(self.value, state, layout) if id(one) in own and key in state["state"]]
        return {**state, "state": {key: state["state"][key] for key in keys}}

    def load(self, saved: SavedItem) -> None:
        entries = saved.state["state"]
        loaded = {one: entries[key] for key, one in _keyed(self.value, saved.state) if key in entries}
        for group, settings in zip(self.value.param_groups, saved.state["param_groups"], strict=True):
            _load_settings(group, settings)
        for inner in _wrapped_by(self.value):
            stepped = [one for group in _groups_of(inner) for one in group if one in loaded]
            refill(inner.state, Contents({one: saved.merger.merge(loaded[one]) for one in stepped}, {}))
        _torch.mark_stepped(self.value)

    def finish(self, saved: SavedItem) -> None:
        """Its attributes are caches of how the parameters are shared out."""


def without_accelerate(value: Any) -> Any:
    """Accelerate's wrapper around an optimizer has no state of its own between steps, and is slow to read."""
    cls = type(value)
    return (
        value.optimizer if (cls.__module__, cls.__name__) == ("accelerate.optimizer", "AcceleratedOptimizer") else value
    )


def is_partitioned(optimizer: Optimizer) -> bool:
    if _wrapped_by(optimizer):
        try:
            optimizer.state_dict()
        except RuntimeError:
            return True
    return False


def join_shares(shares: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A partitioned optimizer's whole state dict."""
    return {**shares[0], "state": dict(sorted((key, one) for share in shares for key, one in share["state"].items()))}


def _wrapped_by(optimizer: Optimizer) -> list[Optimizer]:
    return [one for one in stateful_attributes(optimizer).values() if isinstance(one, Optimizer)]


def _entries(state: Any) -> Mapping[Any, Any] | None:
    """The state by parameter, if this is a state dict as torch makes them."""
    is_usual = isinstance(state, dict) and isinstance(state.get("state"), dict) and "param_groups" in state
    return state["state"] if is_usual else None


def _without_copies(found: ObjectsByPath) -> ObjectsByPath:
    """Of the objects in torch's state dict, the optimizer's own: the entries of its state, and its groups' settings."""
    return {
        path: one
        for path, one in found.items()
        if len(path) > 1 and (path[0] == "state" or (len(path) > 2 and path[2] != "params"))
    }


def _sets(groups: Groups) -> list[list[int]]:
    return sorted(sorted(map(id, group)) for group in groups)


def _keyed(optimizer: Optimizer, state: Any, layout: Mapping[str, Any] | None = None) -> list[tuple[Any, Tensor]]:
    """Each parameter, in the layout's order or else the optimizer's, with the key that it has in a state dict."""
    groups = layout["groups"] if layout else _groups_of(optimizer)
    saved = state.get("param_groups", ()) if isinstance(state, Mapping) else ()
    keys = (key for group in saved for key in group["params"])
    return list(zip(keys, (one for group in groups for one in group), strict=False))


def _groups_of(optimizer: Optimizer) -> Groups:
    return [list(group["params"]) for group in optimizer.param_groups]


def _arrange_groups(optimizer: Optimizer, groups: Groups) -> None:
    """Give the optimizer these groups. Each keeps the dict that holds one of its parameters now."""
    spare = list(optimizer.param_groups)
    arranged = []
    for parameters in groups:
        ids = set(map(id, parameters))
        alike = (at for at, one in enumerate(spare) if not ids.isdisjoint(map(id, one["params"])) or not ids)
        at = next(alike, None)
        group = {**optimizer.defaults, "params": []} if at is None else spare.pop(at)
        group["params"][:] = parameters
        arranged.append(group)
    optimizer.param_groups[:] = arranged


def _load_settings(group: dict[str, Any], saved: Mapping[str, Any]) -> None:
    group.update({name: value for name, value in saved.items() if name != "params"})


@contextlib.contextmanager
def _without_casting(optimizer: Optimizer) -> Iterator[None]:
    """Keep torch's loading from casting state to its parameter's dtype, and from copying what is shared.

    It sees only the plain tensors, so that it chooses their devices.
    """
    withheld: list[tuple[Tensor, dict[str, Any]]] = []
    groups: list[dict[str, Any]] = []

    def withhold(_: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        groups[:] = state["param_groups"]
        shown = dict(state["state"])
        for key, parameter in _keyed(optimizer, state):
            if isinstance(entries := shown.get(key), dict):
                withheld.append((parameter, entries))
                shown[key] = {name: one for name, one in entries.items() if name == "step" or _is_plain(one)}
        return {**state, "state": shown}

    def give_back(_: Optimizer) -> None:
        for parameter, entries in withheld:
            placed = optimizer.state[parameter]
            for name, one in entries.items():
                if _is_plain(one) and isinstance(placed.get(name), Tensor):
                    entries[name] = one.to(placed[name].device)
            optimizer.state[parameter] = entries
        withheld.clear()
        for group, settings in zip(optimizer.param_groups, groups, strict=False):
            _load_settings(group, settings)

    with contextlib.ExitStack() as stack:
        # Newer releases of torch warn of the cast unless they are told to leave it out.
        stack.enter_context(getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)())
        if _torch.takes_load_hooks(optimizer):
            stack.callback(optimizer.register_load_state_dict_pre_hook(withhold).remove)
            stack.callback(optimizer.register_load_state_dict_post_hook(give_back, prepend=True).remove)
        yield


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor or is_dtensor(value)
