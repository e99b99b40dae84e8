"""Knowing a module's parameters as they are now, and hearing of each gradient that one of them receives."""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.parameter import is_lazy

from dualplane import _torch
from dualplane.errors import UsageError

_MEMBER_TABLES = (_torch.parameter_table, _torch.children)
_traits = operator.attrgetter("requires_grad", "dtype", "grad_dtype", "shape", "device")
_requires_grad = operator.attrgetter("requires_grad")
_trackers: weakref.WeakKeyDictionary[ParameterTracker, None] = weakref.WeakKeyDictionary()  # in one order on all ranks


class ParameterTracker:
    """The parameters under a DDP `wrapper`, less the `ignored` names. Frozen ones count, since they may be unfrozen.

    torch tells nobody of most changes to a module, so they are found by comparison, without a walk of the tree.
    `on_gradient` runs in a backward, once a parameter's `.grad` has grown and the program's own hooks have seen it.

    Attributes:
        named: Each parameter once, by its first name in the wrapped module.
        sparse: The names of those whose modules produce sparse gradients.
        version: Grows with each change that is found.
    """

    def __init__(self, wrapper: nn.Module, ignored: Container[str], on_gradient: Callable[[Tensor], None]) -> None:
        self.on_gradient = on_gradient
        self.version = 0
        self._wrapper = weakref.proxy(wrapper)
        self._ignored = ignored
        self._read(claim=True)
        self.mark_replicated()
        _trackers[self] = None
        _watch_registrations()

    def find_replacements(self, *, claim: bool) -> None:
        """Catch up with parameters and submodules that were added, replaced or removed.

        A parameter that several wrappers share reports to the one that has last made a `claim`.
        """
        if (claim and self.must_reclaim) or self._identities != self._current_identities():
            self._read(claim)

    def find_changes(self) -> None:
        """Catch up with those, and also with any parameter that was frozen, unfrozen, cast, moved or reshaped."""
        self.find_replacements(claim=False)
        if self._traits != self._current_traits():
            self._read(claim=False)

    def any_trainable(self) -> bool:
        return any(map(_requires_grad, self.named.values())) or bool(self._lazy)

    def mark_replicated(self) -> None:
        """Record that every rank has the same values."""
        for parameter in self.new.values():
            _GradientHook.of(parameter).is_replicated = True
        self.new: dict[str, Tensor] = {}  # those that this rank has made by itself since

    def notice_registration(self, owner: nn.Module, member: nn.Module | Tensor) -> None:
        """Hear the gradients of a new parameter or submodule, if `owner` is a part of this module."""
        if id(owner) not in self._module_ids:
            return
        if isinstance(member, nn.Module):
            self._module_ids.update(map(id, member.modules()))
        for parameter in member.parameters() if isinstance(member, nn.Module) else [member]:
            self._hook_into(parameter, claim=False)

    def _read(self, claim: bool) -> None:
        modules = dict(self._wrapper.named_modules())
        self.named: dict[str, Tensor] = {}
        self.sparse: set[str] = set()
        self.names: dict[int, str] = {}  # by the parameter's id
        self._lazy: list[Tensor] = []
        self.must_reclaim = False  # one of them reports to another wrapper
        self.new = {}
        for name, owner, parameter in self._walk(modules):
            hook = self._hook_into(parameter, claim)
            if is_lazy(parameter):
                self._lazy.append(parameter)
            elif self.names.setdefault(id(parameter), name) == name:
                self.named[name] = parameter
                if isinstance(owner, nn.Embedding | nn.EmbeddingBag) and owner.sparse:
                    self.sparse.add(name)
                if isinstance(parameter, nn.Parameter) and not hook.is_replicated:
                    self.new[name] = parameter
        self._module_ids = set(map(id, modules.values()))
        self._tables = [table(module).values() for module in modules.values() for table in _MEMBER_TABLES]
        self._members = list(map(list, self._tables))  # held, so that no other object can take one's id
        self._identities = self._current_identities()
        self._traits = self._current_traits()
        self.version += 1

    def _walk(self, modules: dict[str, nn.Module]) -> Iterator[tuple[str, nn.Module, Tensor]]:
        for path, owner in modules.items():
            for name, parameter in owner.named_parameters(path, recurse=False):
                name = name.removeprefix("module.") if path else f"<wrapper>.{name}"
                is_ignored = name in self._ignored or f".{name}" in self._ignored  # torch's spelling at the top level
                is_stand_in = not parameter.is_leaf or _torch.is_under_transform(parameter)  # from `functional_call`
                if is_ignored or is_stand_in:
                    continue
                if _torch.steps_in_backward(parameter):
                    raise UsageError(
                        f"parameter {name!r} has an optimizer that steps inside the backward pass, before dp.DDP has "
                        "averaged its gradient. Call `optimizer.step()` after `backward()` instead."
                    )
                yield name.replace("_orig_mod.", ""), owner, parameter  # the same with `torch.compile` or without

    def _hook_into(self, parameter: Tensor, claim: bool) -> _GradientHook:
        hook = _GradientHook.of(parameter)
        holder = hook.tracker()
        if holder is not None and holder is not self:
            (holder if claim else self).must_reclaim = True
        if holder is None or claim:
            hook.tracker = weakref.ref(self)
        return hook

    def _current_identities(self) -> list[int]:
        members = map(id, itertools.chain.from_iterable(self._tables))
        return [*members, *map(_torch.implementation_id, self.named.values()), *map(is_lazy, self._lazy)]

    def _current_traits(self) -> list[object]:
        parameters = self.named.values()
        return [*map(_traits, parameters), *map(Tensor.stride, parameters)]


class _GradientHook:
    """A parameter's one hook, which reports to the tracker that has claimed it, or to another once that is gone."""

    def __init__(self, hooks: dict[Any, Any]) -> None:
        self.tracker: Callable[[], ParameterTracker | None] = lambda: None
        self.is_replicated = False
        self._hooks = hooks

    @staticmethod
    def of(parameter: Tensor) -> _GradientHook:
        hooks = _torch.gradient_hooks(parameter)
        hook: _GradientHook = hooks.get(_GradientHook) or hooks.setdefault(_GradientHook, _GradientHook(hooks))
        return hook

    @_torch.not_compiled
    def __call__(self, parameter: Tensor) -> None:
        tracker = self.tracker() or _newest_tracker_of(parameter)
        if tracker is None:
            return
        if len(self._hooks) == 1:
            tracker.on_gradient(parameter)
        else:  # the program's own hooks may yet change the gradient
            _torch.after_this_node(functools.partial(tracker.on_gradient, parameter))


def _newest_tracker_of(parameter: Tensor) -> ParameterTracker | None:
    return next((tracker for tracker in reversed(list(_trackers)) if id(parameter) in tracker.names), None)


@functools.cache
def _watch_registrations() -> None:
    """A new parameter may get its gradient before any forward of the wrapper, so it is heard from the start."""
    torch_module.register_module_parameter_registration_hook(_on_registration)
    torch_module.register_module_module_registration_hook(_on_registration)


@_torch.not_compiled
def _on_registration(owner: nn.Module, name: str, member: nn.Module | Tensor | None) -> None:
    if member is not None:
        for tracker in _trackers:
            tracker.notice_registration(owner, member)
