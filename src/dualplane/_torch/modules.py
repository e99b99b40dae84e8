"""The inner tables of modules, optimizers, gradient scalers and FSDP."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

LAZY_HOOKS = ("_initialize_hook", "_load_hook")  # the handles that a lazy module drops at its first forward
MODULE_BOOKKEEPING = frozenset({"_is_full_backward_hook", "_compiled_call_impl", *LAZY_HOOKS})
OPTIMIZER_BOOKKEEPING = frozenset(
    {"_opt_called", "_warned_capturable_if_run_uncaptured", "_zero_grad_profile_name"}
    | {
        f"_optimizer_{call}_{when}_hooks"
        for call in ("step", "state_dict", "load_state_dict")
        for when in ("pre", "post")
    }
)
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SAVING_HOOKS = tuple(
    f"{prefix}_state_dict_{kind}" for prefix in ("", "_optimizer") for kind in ("pre_hooks", "hooks", "post_hooks")
)
_SAVING_CODE = ("state_dict", "_save_to_state_dict", "get_extra_state", "_ddp_params_and_buffers_to_ignore")
_TORCH_S_CODE = {
    base: tuple(getattr(base, name, None) for name in _SAVING_CODE) for base in (torch.nn.Module, torch.optim.Optimizer)
}

class_version: Callable[[Any], int] = operator.attrgetter("_version")  # a state dict's metadata has each module's
tensor_hooks: Callable[[torch.Tensor], Any] = operator.attrgetter("_backward_hooks")

# A module's own tables. Writing to one runs no registration hook.
buffer_table: Callable[[torch.nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
parameter_table: Callable[[torch.nn.Module], Mapping[str, Any]] = operator.attrgetter("_parameters")
children: Callable[[torch.nn.Module], dict[str, torch.nn.Module | None]] = operator.attrgetter("_modules")


def own_parameters(module: torch.nn.Module) -> list[tuple[str, torch.nn.Parameter]]:
    return [(name, parameter) for name, parameter in module._parameters.items() if parameter is not None]


def persistent_buffers(owners: Mapping[str, torch.nn.Module]) -> dict[str, torch.Tensor | None]:
    """The modules' own persistent buffers, those set to None included. Each name starts with its owner's key."""
    return {
        prefix + name: buffer
        for prefix, owner in owners.items()
        if owner._buffers
        for name, buffer in owner._buffers.items()
        if name not in owner._non_persistent_buffers_set
    }


def other_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """The module's own buffers that are not persistent."""
    buffers = module._buffers
    return {name: buffers[name] for name in sorted(module._non_persistent_buffers_set) if name in buffers}


def saving_code(owner: Any) -> tuple[Any, ...]:
    """All that has a say in the state dict of a module or an optimizer, or of a class of them, but for hooks."""
    return tuple([getattr(owner, name, None) for name in _SAVING_CODE])


def saves_as_torch_does(owner: torch.nn.Module | torch.optim.Optimizer) -> bool:
    """Whether its state dict is made of its tables alone, with no code of the program's."""
    base = torch.nn.Module if isinstance(owner, torch.nn.Module) else torch.optim.Optimizer
    fields = vars(owner)
    has_own = any(fields.get(name) is not None for name in _SAVING_CODE) or any(map(fields.get, _SAVING_HOOKS))
    return not has_own and saving_code(type(owner)) == _TORCH_S_CODE[base]


def hooks_of(owners: Iterable[object], tensors: Iterable[torch.Tensor] = ()) -> list[object]:
    tables = [vars(owner).get(table) for owner in owners for table in _HOOK_TABLES]
    tables += [tensor._backward_hooks for tensor in tensors]
    return [hook for table in tables if table for hook in table.values()]


def takes_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """A wrapper may never have called its base class's constructor."""
    return all(hasattr(optimizer, f"_optimizer_load_state_dict_{when}_hooks") for when in ("pre", "post"))


def unreduced_gradients(modules: Iterable[torch.nn.Module]) -> list[tuple[Any, str]]:
    """Where FSDP2 holds gradients that it has been told not to reduce yet, as objects and their attributes."""
    places: list[tuple[Any, str]] = []
    for state in (module._get_fsdp_state() for module in modules if hasattr(type(module), "_get_fsdp_state")):  # type: ignore[operator]
        for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
            places.append((group, "_partial_reduce_output"))
            for parameter in group.fsdp_params:
                places += [(parameter, name) for name in vars(parameter).keys() & {"unsharded_accumulated_grad"}]
                places.append((getattr(parameter, "_unsharded_param", None), "grad"))
    return [(holder, name) for holder, name in places if getattr(holder, name, None) is not None]


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keep a scheduler from warning that it steps before its optimizer has."""
    vars(optimizer)["_opt_called"] = True


def forget_step(scaler: torch.amp.GradScaler) -> None:
    """Drop what a GradScaler remembers of a step that has not reached `update`."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()
