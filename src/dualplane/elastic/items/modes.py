"""Which of a module's parts train and which evaluate, as distinct from a validation that is going on."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

from dualplane.elastic.items import gradients


class Modes:
    """The keeper of the `training` flags of one module's tree.

    A trained model that has changed its mode since the last optimizer step is in a phase, such as a validation, which a
    restart does not continue. Then the modes of that step count.
    """

    def __init__(self, owners: Mapping[str, nn.Module]) -> None:
        self._owners = owners
        self._declared = self._at_step = self._now()
        self._has_seen_step = False
        gradients.listeners.add(self)

    def note_step(self) -> None:
        self._at_step = self._now()
        self._has_seen_step = True

    def read(self, owners: Mapping[str, nn.Module]) -> dict[str, bool]:
        """The modes that are not as they were declared."""
        self._owners = owners
        modes = self._at_step if self._is_in_phase() else self._now()
        return {path: mode for path, mode in modes.items() if mode != self._declared.get(path)}

    def load(self, owners: Mapping[str, nn.Module], changed: Mapping[str, bool]) -> None:
        self._owners = owners
        is_in_phase = self._is_in_phase()
        self._at_step = {**self._declared, **changed}
        for path, owner in () if is_in_phase else owners.items():
            owner.training = self._at_step.get(path, owner.training)

    def _now(self) -> dict[str, bool]:
        return {path: owner.training for path, owner in self._owners.items()}

    def _is_in_phase(self) -> bool:
        root = self._owners[""]
        has_turned = root.training != self._at_step[""]
        return has_turned and (not self._has_seen_step or gradients.are_stepped(root.parameters()))
