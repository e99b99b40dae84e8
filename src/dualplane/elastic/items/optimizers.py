"""Optimizers as items. Their own `load_state_dict` goes by position, casts their state, and replaces their groups."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from dualplane import _torch
from dualplane.codec import Placement
from dualplane.elastic.items import shards
from dualplane.elastic.items.attributes import Attributes
from dualplane.elastic.items.containers import Contents, Path, refill
from dualplane.elastic.items.kinds import OPTIMIZER_ATTRIBUTES, STEPPERS, Facet, Item, Saved, stateful_attributes
from dualplane.elastic.items.merging import Merger, can_overwrite
from dualplane.elastic.items.packing import Homes, Packer, Places, survey
from dualplane.errors import StateError

Groups = list[list[Tensor]]


class OptimizerItem(Item):
    """An optimizer, whose state follows each parameter wherever the parameter now stands."""

    kind = "optimizer"

    def __init__(self, value: Optimizer, placement: Placement) -> None:
        super().__init__(value, placement)
        self.load_order = 2 if self._inner() else 3  # A wrapper's code may load those inside it, and less well.
        self.ignored: Collection[int] = ()  # The ids of the parameters that DDP ignores.
        self.orphans: dict[str, Tensor] = {}  # The declared parameters that no other item holds.
        self._own_entries: dict[Any, Any] = {}  # The ignored parameters' state, as of the last `read`.
        self._declared_groups = ""

    def declare(self, state: Any) -> None:
        """A wrapper's state dict may be the inner optimizer's, and leave its own `state` out."""
        self.orphans = {}
        inner = self._inner().values()
        is_delegating = inner and type(self.value).state_dict is not Optimizer.state_dict
        has_own_state = is_delegating and all(one.state is not self.value.state for one in inner)
        builtin = OPTIMIZER_ATTRIBUTES - {"state"} if has_own_state else OPTIMIZER_ATTRIBUTES
        self.attributes = Attributes({"": self.value}, builtin, self._placement)

    def name_parameters(self, packer: Packer, name: str) -> None:
        """Note the groups that a restart will make, once the other items have been declared."""
        known = [one for one in self.parameters() if id(one) in packer.anchors or packer.has_seen(one)]
        named = set(map(id, known))
        self.orphans = {str(at): one for at, one in enumerate(self.parameters()) if id(one) not in named}
        groups = [[one for one in group if id(one) in named] for group in self._groups()]
        links = packer.pack(name, groups)[0]
        described = [(sorted(map(repr, own)), len(group)) for own, group in zip(links, self._groups(), strict=True)]
        self._declared_groups = xxhash.xxh3_64_hexdigest(repr(sorted(described)).encode())

    def read(self) -> Any:
        """Entries go in their parameters' order. The order in which they were made may differ by rank."""
        state = self.value.state_dict()
        entries = _entries(state)
        self._own_entries = {}
        if entries is None:
            return state
        ignored = {key for key, one in self._keyed(state) if id(one) in self.ignored} if self.ignored else set()
        keys = sorted(entries) if all(type(key) is int for key in entries) else list(entries)
        self._own_entries = {key: entries[key] for key in keys if key in ignored}
        return {**state, "state": {key: entries[key] for key in keys if key not in ignored}}

    def inner(self, state: Any) -> dict[str, Any]:
        return {path: one for path, one in self.held().items() if isinstance(one, STEPPERS)}

    def members(self) -> Mapping[str, Any]:
        return self.orphans

    def trainables(self, places: Places) -> Mapping[str, Tensor]:
        return self.orphans

    def facets(self) -> dict[Facet, Any]:
        return {
            Facet.LAYOUT: {"declared": self._declared_groups, "groups": self._groups()},
            Facet.PARAMETERS: {at: one.detach() for at, one in self.orphans.items() if not is_lazy(one)} or None,
            Facet.IGNORED: self._own_entries or None,
            **super().facets(),
        }

    def places(self, state: Any, found: Places, packer: Packer) -> Places:
        """What it holds itself. A state dict has copies of its groups, and its own code may copy more."""
        if type(self.value).state_dict is not Optimizer.state_dict:
            live = set(map(id, survey([*self.value.state.values(), self.value.param_groups]).values()))
            return {path: one for path, one in found.items() if id(one) in live}
        return {path: one for path, one in found.items() if _is_own(path)}

    def fit(self) -> str:
        parameters = self.parameters()
        fit = f"{type(self.value).__name__} over groups of {list(map(len, self._groups()))} parameters"
        if any(map(is_lazy, parameters)):
            return fit
        return f"{fit} (shapes {xxhash.xxh32_hexdigest(repr([tuple(one.shape) for one in parameters]).encode())})"

    def require_restorable(self, state: Any, packer: Packer) -> None:
        for number, group in enumerate(self._groups()):
            for at, one in enumerate(group):
                if id(one) not in packer.anchors and not packer.has_seen(one):
                    raise StateError(
                        f"parameter {at} of its group {number} belongs to no item, and was not there at the State's "
                        "first call, so a restart could not find it. Make it before sync(), or keep it in an item."
                    )

    def check(self, saved: Saved) -> None:
        layout = saved.facets.get(Facet.LAYOUT)
        is_same_class = saved.fit.partition(" ")[0] == type(self.value).__name__
        is_by_position = layout is None or self.orphans
        if not is_same_class or (
            is_by_position and not self._has_grown(saved) and not saved.fit.startswith(self.fit())
        ):
            super().check(saved)
        if layout and layout["declared"] != self._declared_groups and _sets(layout["groups"]) != _sets(self._groups()):
            raise StateError(
                f"it was saved from {saved.fit}, and is now made over other parameters or groups: {self.fit()}. Make "
                "it as the saved run did, or give it another name and call sync(strict=False) to start it afresh."
            )

    def prepare(self, saved: Saved) -> None:
        """Put the groups as they were saved, and note the objects that loading would replace."""
        self._former = list(zip(self.value.param_groups, self._groups(), strict=True))
        if (layout := saved.facets.get(Facet.LAYOUT)) is not None:
            _arrange(self.value, layout["groups"])
        self._note_homes()

    def unprepare(self) -> None:
        self.reseat(Merger())
        for group, parameters in self._former:
            group["params"][:] = parameters
        self.value.param_groups[:] = [group for group, _ in self._former]
        self._note_homes()

    def may_refuse(self) -> bool:
        return not type(self.value).__module__.startswith("torch.optim")

    def templates(self, saved: Saved) -> Any:
        """A new optimizer has no state to go by, but each tensor of it is sharded like its parameter."""
        entries = _entries(saved.state) or {}
        keyed = self._keyed(saved.state, saved.facets.get(Facet.LAYOUT))
        return {"state": {key: dict.fromkeys(entries[key], one) for key, one in keyed if key in entries}}

    def load(self, saved: Saved) -> None:
        with _uncast(self.value):
            self.value.load_state_dict(self.to_user(saved))
        _torch.mark_stepped(self.value)
        for group, former in zip(self.value.param_groups, self._group_places.values(), strict=False):
            if saved.lacks_items:  # A new scheduler has put its settings there.
                group.update({name: one for name, one in former.items() if name not in group})
        self.reseat(saved.merger)

    def reseat(self, merger: Merger) -> None:
        """Move the loaded groups and state into the objects that were there before."""
        optimizer = self.value
        groups, state = self._holders
        merger.protect(map(merger.leave, self.parameters()))
        loaded = {key: merger.merge(entries) for key, entries in optimizer.state.items()}
        homes = Homes(self._group_places)
        groups[:] = [merger.merge(group, homes, (number,)) for number, group in enumerate(optimizer.param_groups)]
        merger.release(self._group_places.values())
        state.clear()
        state.update(loaded)
        for name, holder in (("param_groups", groups), ("state", state)):
            if name in vars(optimizer):
                vars(optimizer)[name] = holder

    def finish(self, saved: Saved) -> None:
        for at, value in (saved.facets.get(Facet.PARAMETERS) or {}).items():
            if can_overwrite(self.orphans.get(at), value):
                _torch.copy_across(self.orphans[at], value)
        entries = {at: self.value.state[one] for at, one in enumerate(self.parameters()) if one in self.value.state}
        places = survey({"state": entries, "param_groups": self.value.param_groups})
        saved.homes_of().update({path: one for path, one in places.items() if _is_own(path)})
        super().finish(saved)

    def drop_step(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def to_user(self, saved: Saved) -> Any:
        if own := saved.facets.get(Facet.IGNORED):
            return {**saved.state, "state": {**saved.state["state"], **own}}
        return saved.state

    def set_number(self, path: str, value: float) -> None:
        """Set a setting of a group or an entry of the state, if that path of its state dict leads to one."""
        holders = {f"value['param_groups'][{at}]": group for at, group in enumerate(self.value.param_groups)}
        holders |= {f"value['state'][{at}]": self.value.state.get(one, {}) for at, one in enumerate(self.parameters())}
        holder = holders.get(path.rpartition("[")[0], {})
        holder.update({name: value for name in holder if path.endswith(f"[{name!r}]")})

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.value.param_groups for parameter in group["params"]]

    def _groups(self) -> Groups:
        return [list(group["params"]) for group in self.value.param_groups]

    def _note_homes(self) -> None:
        optimizer = self.value
        self._holders = optimizer.param_groups, optimizer.state
        self._group_places: Places = {(number,): group for number, group in enumerate(optimizer.param_groups)}

    def _has_grown(self, saved: Saved) -> bool:
        layout = saved.facets.get(Facet.LAYOUT)
        return layout is not None and list(map(len, layout["groups"])) != list(map(len, self._groups()))

    def _inner(self) -> dict[str, Optimizer]:
        return {path: one for path, one in self.held().items() if isinstance(one, Optimizer)}

    def _keyed(self, state: Any, layout: Mapping[str, Any] | None = None) -> list[tuple[Any, Tensor]]:
        """Each parameter, with the key that it has in a state dict."""
        groups = state.get("param_groups", ()) if isinstance(state, Mapping) else ()
        parameters = [one for group in layout["groups"] for one in group] if layout else self.parameters()
        return list(zip((key for group in groups for key in group["params"]), parameters, strict=False))


class PartitionedOptimizerItem(OptimizerItem):
    """An optimizer that has no state dict to give, since on each rank an inner one steps a share of its parameters.

    Each rank saves its share, and takes from all of them whatever it steps at the restore.
    """

    def read(self) -> Any:
        held = {id(key): entries for inner in self._inner().values() for key, entries in inner.state.items()}
        groups = Optimizer.state_dict(self.value)["param_groups"]
        state = {at: held[id(one)] for at, one in enumerate(self.parameters()) if id(one) in held}
        return {"state": state, "param_groups": groups}

    def inner(self, state: Any) -> dict[str, Any]:
        return {}

    def facets(self) -> dict[Facet, Any]:
        return {Facet.LAYOUT: super().facets()[Facet.LAYOUT]}

    def share_of(self, state: Any, layout: Mapping[str, Any] | None) -> Any:
        """The part of all ranks' state that this rank steps."""
        own = {id(one) for inner in self._inner().values() for group in inner.param_groups for one in group["params"]}
        keys = [key for key, one in self._keyed(state, layout) if id(one) in own and key in state["state"]]
        return {**state, "state": {key: state["state"][key] for key in keys}}

    def require_restorable(self, state: Any, packer: Packer) -> None:
        super().require_restorable(state, packer)
        if len(self.value.param_groups) != self._group_count:
            raise StateError("it has gained a group, which a restart could not share out. Add it before sync().")

    def declare(self, state: Any) -> None:
        super().declare(state)
        self._group_count = len(self.value.param_groups)

    def load(self, saved: Saved) -> None:
        entries = saved.state["state"]
        loaded = {one: entries[key] for key, one in self._keyed(saved.state) if key in entries}
        for group, settings in zip(self.value.param_groups, saved.state["param_groups"], strict=True):
            group.update({name: value for name, value in settings.items() if name != "params"})
        for inner in self._inner().values():
            stepped = [one for group in inner.param_groups for one in group["params"] if one in loaded]
            merged = {one: saved.merger.merge(loaded[one]) for one in stepped}
            refill(inner.state, Contents(merged, {}))
        _torch.mark_stepped(self.value)

    def finish(self, saved: Saved) -> None:
        """Its attributes are caches of how the parameters are shared out."""


def optimizer_item(optimizer: Optimizer, placement: Placement) -> OptimizerItem:
    if any(isinstance(one, Optimizer) for one in stateful_attributes(optimizer).values()):
        try:
            optimizer.state_dict()
        except RuntimeError:
            return PartitionedOptimizerItem(optimizer, placement)
    return OptimizerItem(optimizer, placement)


def join_shares(shares: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A partitioned optimizer's whole state dict."""
    return {**shares[0], "state": dict(sorted((key, one) for share in shares for key, one in share["state"].items()))}


def _entries(state: Any) -> Mapping[Any, Any] | None:
    """The state by parameter, if this is a state dict as torch makes them."""
    is_usual = isinstance(state, dict) and isinstance(state.get("state"), dict) and "param_groups" in state
    return state["state"] if is_usual else None


def _is_own(path: Path) -> bool:
    """Whether what lies there in torch's state dict is the optimizer's own object."""
    return len(path) > 1 and (path[0] == "state" or (len(path) > 2 and path[2] != "params"))


def _sets(groups: Groups) -> list[list[int]]:
    return sorted(sorted(map(id, group)) for group in groups)


def _arrange(optimizer: Optimizer, groups: Groups) -> None:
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


@contextlib.contextmanager
def _uncast(optimizer: Optimizer) -> Iterator[None]:
    """Keep torch's loading from casting state to its parameter's dtype, and from copying what is shared.

    It sees only the plain tensors, so that it chooses their devices.
    """
    withheld: list[tuple[Tensor, Mapping[str, Any]]] = []
    groups: list[dict[str, Any]] = []

    def withhold(_: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        keys = [key for group in state["param_groups"] for key in group["params"]]
        parameters = [one for group in optimizer.param_groups for one in group["params"]]
        groups[:] = state["param_groups"]
        shown = dict(state["state"])
        for key, parameter in zip(keys, parameters, strict=False):
            if isinstance(entries := shown.get(key), dict):
                withheld.append((parameter, entries))
                shown[key] = {name: one for name, one in entries.items() if name == "step" or _is_placed(one)}
        return {**state, "state": shown}

    def give_back(_: Optimizer) -> None:
        for parameter, entries in withheld:
            placed = optimizer.state[parameter]
            for name, one in entries.items():
                if _is_placed(one) and isinstance(placed.get(name), Tensor):
                    entries[name] = one.to(placed[name].device)  # type: ignore[index]
            optimizer.state[parameter] = entries
        withheld.clear()
        for group, settings in zip(optimizer.param_groups, groups, strict=False):
            group.update({name: one for name, one in settings.items() if name != "params"})

    with contextlib.ExitStack() as stack:
        # Newer releases of torch warn of the cast unless they are told to leave it out.
        stack.enter_context(getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)())
        if _torch.takes_load_hooks(optimizer):
            stack.callback(optimizer.register_load_state_dict_pre_hook(withhold).remove)
            stack.callback(optimizer.register_load_state_dict_post_hook(give_back, prepend=True).remove)
        yield


def _is_placed(value: Any) -> bool:
    return type(value) is Tensor or shards.is_dtensor(value)
