"""Gradients that no optimizer step has used yet, which are part of a commit."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from dualplane import _torch
from dualplane.elastic.items import shards
from dualplane.elastic.items.references.containers import address_of
from dualplane.memory.strides import is_dense

_USED_AT = "_dualplane_used_at"  # An attribute of a gradient: its version when a step last used it.
_SAMPLE_BYTES = 256


class StepListener(Protocol):
    """An object that is told of every optimizer's steps, for as long as it lives."""

    def note_step(self, optimizer: torch.optim.Optimizer) -> None: ...


listeners: weakref.WeakSet[StepListener] = weakref.WeakSet()
_samples: weakref.WeakKeyDictionary[torch.optim.Optimizer, bytes] = weakref.WeakKeyDictionary()  # As of its last step.


@functools.cache
def watch_steps() -> None:
    """From now on, every optimizer's step marks the gradients that it has used."""
    register_optimizer_step_post_hook(_after_step)


def notice_hidden_writes() -> None:
    """A write through `.data` leaves a gradient's version as it was. On the host, a sample of the last one shows it."""
    for optimizer, sample in list(_samples.items()):
        gradients = _gradients_of(optimizer)
        if gradients and _is_used(gradients[-1]) and _sample(gradients[-1]) != sample:
            for gradient in filter(_is_used, gradients):
                setattr(gradient, _USED_AT, -1)


def pending(parameters: Mapping[str, Tensor]) -> dict[str, Tensor | None] | None:
    """The unused gradients, if there are any. None stands for one that has been zeroed since its step."""
    unused = {key: one.grad for key, one in parameters.items() if one.grad is not None and not _is_used(one.grad)}
    reused = {key: one.any() for key, one in unused.items() if hasattr(one, _USED_AT) and address_of(one)}
    devices = {flag.device for flag in reused.values()}
    are_nonzero = torch.stack(list(reused.values())).tolist() if len(devices) == 1 else list(reused.values())
    zeroed = {key for key, is_nonzero in zip(reused, are_nonzero, strict=True) if not is_nonzero}
    return {key: None if key in zeroed else _on_host(one) for key, one in unused.items()} or None


def restore(parameters: Mapping[str, Tensor], saved: Mapping[str, Tensor | None]) -> None:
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


def mean_of(saved: Sequence[Mapping[str, Tensor | None] | None]) -> dict[str, Tensor | None]:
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


def _gradients_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [grad for group in optimizer.param_groups for one in group["params"] if (grad := one.grad) is not None]


def _sample(gradient: Tensor) -> bytes:
    is_in_sight = gradient.is_cpu and address_of(gradient) and is_dense(gradient)
    return ctypes.string_at(gradient.data_ptr(), min(gradient.nbytes, _SAMPLE_BYTES)) if is_in_sight else b""


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    gradients = _gradients_of(optimizer)
    if gradients:
        _samples[optimizer] = _sample(gradients[-1])
    for gradient, version in zip(gradients, _torch.versions(gradients), strict=True):
        setattr(gradient, _USED_AT, version)
    for listener in list(listeners):
        listener.note_step(optimizer)
