"""Which of a module's parts train and which evaluate, as distinct from a validation that is going on."""

from __future__ import annotations

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from torch import nn
from torch.optim import Optimizer

from dualplane.elastic.items.extras import gradients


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
        self._optimizers: WeakKeyDictionary[Optimizer, tuple[int, bool]] = WeakKeyDictionary()
        gradients.listeners.add(self)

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
