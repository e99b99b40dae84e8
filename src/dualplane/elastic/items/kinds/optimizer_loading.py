"""What torch's `Optimizer.load_state_dict` needs around it: it goes by position, casts state, and replaces groups."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dualplane import _torch
from dualplane.elastic.items.shards import is_dtensor

Groups = list[list[Tensor]]


def keyed_parameters(state: Any, groups: Groups) -> list[tuple[Any, Tensor]]:
    """Each parameter of these groups, with the key that it has in a state dict."""
    saved = state.get("param_groups", ()) if isinstance(state, Mapping) else ()
    keys = (key for group in saved for key in group["params"])
    return list(zip(keys, (one for group in groups for one in group), strict=False))


def groups_of(optimizer: Optimizer) -> Groups:
    return [list(group["params"]) for group in optimizer.param_groups]


def arrange_groups(optimizer: Optimizer, groups: Groups) -> None:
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


def load_settings(group: dict[str, Any], saved: Mapping[str, Any]) -> None:
    group.update({name: value for name, value in saved.items() if name != "params"})


@contextlib.contextmanager
def without_casting(optimizer: Optimizer) -> Iterator[None]:
    """Keep torch's loading from casting state to its parameter's dtype, and from copying what is shared.

    It sees only the plain tensors, so that it chooses their devices.
    """
    withheld: list[tuple[Tensor, dict[str, Any]]] = []
    groups: list[dict[str, Any]] = []

    def withhold(_: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        groups[:] = state["param_groups"]
        shown = dict(state["state"])
        for key, parameter in keyed_parameters(state, groups_of(optimizer)):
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
            load_settings(group, settings)

    with contextlib.ExitStack() as stack:
        # Newer releases of torch warn of the cast unless they are told to leave it out.
        stack.enter_context(getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)())
        if _torch.takes_load_hooks(optimizer):
            stack.callback(optimizer.register_load_state_dict_pre_hook(withhold).remove)
            stack.callback(optimizer.register_load_state_dict_post_hook(give_back, prepend=True).remove)
        yield


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor or is_dtensor(value)
