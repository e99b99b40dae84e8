"""The state that only optimizers' steps reveal: which gradients are still unused, and which modes a model trains in."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from dualplane import _torch
from dualplane.elastic.items import shards
from dualplane.elastic.items.references.containers import address_of
from dualplane.memory.strides import is_dense

_USED_AT = "_dualplane_used_at"  # An attribute of a gradient: its version when a step last used it.
_SAMPLE_BYTES = 256

observers: weakref.WeakSet[Any] = weakref.WeakSet()  # Each one's `note_step` is called after every step.
_samples: weakref.WeakKeyDictionary[Optimizer, bytes] = weakref.WeakKeyDictionary()  # As of its last step.


class Modes:
    """The tracker of the `training` flags of one module's tree.

    A trained model is in a phase, such as a validation, if its mode is neither that of its own last step nor that of
    any optimizer's last. A restart does not continue a phase, so then the modes of the last step count.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._declared = self._at_step = self._now()
        self._has_seen_step = False
        self._at_own_step: bool | None = None  # The root's mode. None if no optimizer has stepped its parameters.
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, tuple[int, bool]] = weakref.WeakKeyDictionary()
        observers.add(self)

    def note_step(self, optimizer: Optimizer) -> None:
        self._at_step = self._now()
        self._has_seen_step = True
        if self._is_stepped_by(optimizer):
            self._at_own_step = self._at_step[""]

    def read(self, modules: Mapping[str, nn.Module]) -> dict[str, bool]:
        """The modes that are not as they were declared."""
        self._modules = modules
        modes = self._at_step if self._is_in_phase() else self._now()
        return {path: mode for path, mode in modes.items() if mode != self._declared.get(path)}

    def load(self, modules: Mapping[str, nn.Module], changed: Mapping[str, bool]) -> None:
        self._modules = modules
        is_in_phase = self._is_in_phase()
        self._at_step = {**self._declared, **changed}
        if self._at_own_step is not None:
            self._at_own_step = self._at_step[""]
        if not is_in_phase:
            for path, module in modules.items():
                module.training = self._at_step.get(path, module.training)

    def _now(self) -> dict[str, bool]:
        return {path: module.training for path, module in self._modules.items()}

    def _is_in_phase(self) -> bool:
        is_trained = self._at_own_step is not None or not self._has_seen_step
        return is_trained and self._modules[""].training not in (self._at_step[""], self._at_own_step)

    def _is_stepped_by(self, optimizer: Optimizer) -> bool:
        """The answer holds until the optimizer gains a group."""
        groups = optimizer.param_groups
        if self._optimizers.get(optimizer, (None,))[0] != len(groups):
            stepped = {id(one) for group in groups for one in group["params"]}
            self._optimizers[optimizer] = len(groups), not stepped.isdisjoint(map(id, self._modules[""].parameters()))
        return self._optimizers[optimizer][1]


@functools.cache
def watch_steps() -> None:
    """From now on, every optimizer's step marks the gradients that it has used, and notes the modes."""
    register_optimizer_step_post_hook(_after_step)


def notice_hidden_writes() -> None:
    """A write through `.data` leaves a gradient's version as it was. On the host, a sample of the last one shows it."""
    for optimizer, sample in list(_samples.items()):
        gradients = _gradients_of(optimizer)
        if gradients and _sample(gradients[-1]) != sample and _is_used(gradients[-1]):
            for gradient in filter(_is_used, gradients):
                setattr(gradient, _USED_AT, -1)


def are_all_used(parameters: Iterable[Tensor]) -> bool:
    """Whether a step has used every gradient that these have."""
    gradients = [gradient for one in parameters if (gradient := one.grad) is not None]
    return [getattr(one, _USED_AT, None) for one in gradients] == _torch.versions(gradients)


def unused_gradients(parameters: Mapping[str, Tensor]) -> dict[str, Tensor | None] | None:
    """The unused gradients, if there are any. None stands for one that has been zeroed since its step."""
    if not parameters or are_all_used(parameters.values()):
        return None
    unused = {key: one.grad for key, one in parameters.items() if one.grad is not None and not _is_used(one.grad)}
    reused = {key: one.any() for key, one in unused.items() if hasattr(one, _USED_AT) and address_of(one)}
    devices = {flag.device for flag in reused.values()}
    are_nonzero = torch.stack(list(reused.values())).tolist() if len(devices) == 1 else list(reused.values())
    zeroed = {key for key, is_nonzero in zip(reused, are_nonzero, strict=True) if not is_nonzero}
    return {key: None if key in zeroed else _on_host(one) for key, one in unused.items()} or None


def restore_gradients(parameters: Mapping[str, Tensor], saved: Mapping[str, Tensor | None]) -> None:
    for key, gradient in saved.items():
        parameter = parameters.get(key)
        if parameter is None:
            continue
        if gradient is None:
            parameter.grad = torch.zeros_like(parameter)
            setattr(parameter.grad, _USED_AT, -1)
        elif gradient.layout is torch.strided and not shards.is_dtensor(gradient):
            parameter.grad = torch.empty_like(parameter, dtype=gradient.dtype).copy_(gradient)  # With its strides.
        else:
            parameter.grad = gradient.to(parameter.device)


def mean_gradients(saved: Sequence[Mapping[str, Tensor | None] | None]) -> dict[str, Tensor | None]:
    """What each of any number of ranks must hold, for their average to be that of these."""
    totals: dict[str, Tensor | None] = {}
    for own in saved:
        for key, gradient in (own or {}).items():
            total = totals.get(key)
            if gradient is not None:
                total = gradient / len(saved) if total is None else total + gradient / len(saved)
            totals[key] = total
    return totals


def _on_host(gradient: Tensor) -> Tensor:
    """They may differ by rank, and one GPU has no room for every rank's."""
    return gradient.detach() if shards.is_dtensor(gradient) else gradient.detach().cpu()


def _is_used(gradient: Tensor) -> bool:
    return [getattr(gradient, _USED_AT, None)] == _torch.versions([gradient])


def _gradients_of(optimizer: Optimizer) -> list[Tensor]:
    return [grad for group in optimizer.param_groups for one in group["params"] if (grad := one.grad) is not None]


def _sample(gradient: Tensor) -> bytes:
    is_in_sight = gradient.is_cpu and address_of(gradient) and is_dense(gradient)
    return ctypes.string_at(gradient.data_ptr(), min(gradient.nbytes, _SAMPLE_BYTES)) if is_in_sight else b""


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    gradients = _gradients_of(optimizer)
    if gradients:
        _samples[optimizer] = _sample(gradients[-1])
    for gradient, version in zip(gradients, _torch.versions(gradients), strict=True):
        setattr(gradient, _USED_AT, version)
    for observer in list(observers):
        observer.note_step(optimizer)
