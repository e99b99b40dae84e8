"""Modules and optimizers, whose own `load_state_dict` half-loads, refuses resized buffers and changes dtypes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from dualplane import _torch
from dualplane.codec import describe
from dualplane.elastic.items.kinds import Item, can_overwrite
from dualplane.errors import StateError

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class ModuleItem(Item):
    """A module, less its DDP and `torch.compile` wrappers at any depth, so that its keys do not depend on them."""

    kind = "module"

    def __init__(self, value: nn.Module) -> None:
        super().__init__(value)
        self._module = _unwrap(value)
        buffers = self._buffers()
        self._unset_at_first = {key for key, buffer in buffers.items() if buffer is None}
        self._kept = WeakValueDictionary({key: buffer for key, buffer in buffers.items() if buffer is not None})

    def read(self) -> dict[str, Any]:
        with _bare(self._module):
            return self._module.state_dict()

    def check(self, state: Any, fit: str) -> None:
        if not isinstance(state, Mapping):
            raise StateError(f"its saved state is {describe(state)}, not a state dict")
        own, buffers = self.read(), self._buffers()
        problems = [f"{key!r} was not saved" for key in own if key not in state and key not in self._unset_at_first]
        problems += [f"{key!r} is not in the module" for key in state if key not in own and key not in buffers]
        for key, parameter in self._parameters().items():
            if key in own and key in state and not is_lazy(parameter) and describe(state[key]) != describe(own[key]):
                problems.append(f"{key!r} was saved as {describe(state[key])}, and is {describe(own[key])}")
        if problems:
            more = f"; and {len(problems) - 4} more" if len(problems) > 4 else ""
            raise StateError("; ".join(problems[:4]) + more)

    def may_refuse(self) -> bool:
        """Entries that are neither parameters nor buffers go through the module's own code."""
        known = {*self._parameters(), *self._buffers()}
        return not known.issuperset(self.read())

    def borrowed(self) -> set[str]:
        return {f"value[{key!r}]" for key in self._parameters()}

    def load(self, state: Mapping[str, Any]) -> None:
        with _bare(self._module):
            self._fit_buffers(state)
            self._module.load_state_dict(state)

    def drop_step(self) -> None:
        self._module.zero_grad(set_to_none=True)

    def _fit_buffers(self, state: Mapping[str, Any]) -> None:
        """Write into the buffers that the module keeps. One that forward has assigned may be the caller's input."""
        sources: dict[int, Tensor] = {}  # Two names for one tensor may need two values.
        for key, old in self._buffers().items():
            new = state.get(key)
            if isinstance(new, Tensor):
                kept = old is not None and old is self._kept.get(key) and (is_lazy(old) or can_overwrite(old, new))
                if not kept or sources.setdefault(id(old), new) is not new:
                    self._assign(key, new.to(old.device) if old is not None and new.is_cpu else new)
            elif key in self._unset_at_first and key not in state:
                self._assign(key, None)

    def _parameters(self) -> dict[str, nn.Parameter]:
        with _bare(self._module):
            return dict(self._module.named_parameters(remove_duplicate=False))

    def _buffers(self) -> dict[str, Tensor | None]:
        with _bare(self._module):
            owners = dict(self._module.named_modules(remove_duplicate=False))
        return _torch.persistent_buffers({f"{path}." if path else "": owner for path, owner in owners.items()})

    def _assign(self, key: str, buffer: Tensor | None) -> None:
        path, _, name = key.rpartition(".")
        _torch.set_persistent_buffer(self._module.get_submodule(path), name, buffer)


class OptimizerItem(Item):
    kind = "optimizer"

    def read(self) -> dict[str, Any]:
        state: dict[str, Any] = self.value.state_dict()
        return state

    def fit(self) -> str:
        parameters = self._parameters()
        shapes = xxhash.xxh32_hexdigest(repr([tuple(one.shape) for one in parameters if not is_lazy(one)]).encode())
        groups = [len(group["params"]) for group in self.value.param_groups]
        lazy = any(map(is_lazy, parameters))
        return f"{type(self.value).__name__} over groups of {groups} parameters" + (
            "" if lazy else f" (shapes {shapes})"
        )

    def check(self, state: Any, fit: str) -> None:
        if not fit.startswith(self.fit()):  # Lazy parameters have no shapes to compare yet.
            super().check(state, fit)

    def may_refuse(self) -> bool:
        return not type(self.value).__module__.startswith("torch.optim")

    def templates(self, state: Mapping[str, Any]) -> Any:
        """A new optimizer has no state to go by, but each tensor of it is sharded like its parameter."""
        return {"state": {key: dict.fromkeys(entries, parameter) for key, parameter, entries in self._pairs(state)}}

    def load(self, state: Mapping[str, Any]) -> None:
        # Newer releases of torch warn of the cast that is undone below, unless they are told to leave it out.
        keep_dtypes = getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)
        with keep_dtypes():
            self.value.load_state_dict(state)
        _torch.mark_stepped(self.value)
        for _, parameter, entries in self._pairs(state):
            loaded = self.value.state[parameter]
            for name, saved in entries.items():
                cast = loaded.get(name)  # To the parameter's dtype, which spoils float32 state beside half weights.
                if isinstance(saved, Tensor) and isinstance(cast, Tensor) and cast.dtype != saved.dtype:
                    loaded[name] = saved.to(cast.device)

    def drop_step(self) -> None:
        for parameter in self._parameters():
            parameter.grad = None

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.value.param_groups for parameter in group["params"]]

    def _pairs(self, state: Mapping[str, Any]) -> list[tuple[Any, Tensor, Mapping[str, Any]]]:
        """Each key of the saved state, its parameter here, and its entries."""
        keys = [key for group in state.get("param_groups", ()) for key in group["params"]]
        saved = state.get("state", {})
        return [(key, one, saved[key]) for key, one in zip(keys, self._parameters(), strict=False) if key in saved]


@contextlib.contextmanager
def _bare(module: nn.Module) -> Iterator[None]:
    """Take the wrappers out of a module's tree for a while. Renaming keys would miss those that hooks rename."""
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
        yield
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
