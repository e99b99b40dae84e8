"""What a loader's code can change as it runs, and the record from which a restart has it change the same."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from dualplane import rng
from dualplane.data.generators import find_generators
from dualplane.elastic.items.kinds.base import SavedItem
from dualplane.elastic.items.kinds.generators import GlobalGenerators
from dualplane.elastic.snapshot import HOST_CODEC

T = TypeVar("T")
Values = dict[str, Any]  # By the variable's name. msgpack takes them.

_GLOBAL = ("python", "numpy", "torch")
_NUMBERS = (int, float, bool)
_WRAPPED = ("dataset", "sampler", "batch_sampler", "data_collator", "collator")  # Where one part holds the next.
_LIST_SAMPLE = 64


class LoaderVariables:
    """The global CPU generators, the generators that a loader's parts lead to, and the numbers in their attributes.

    Args:
        parts: Its dataset, sampler and collate function, by name.
    """

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = parts
        self._globals = GlobalGenerators(torch.device("cpu"), HOST_CODEC.placement)
        self._attributes = _attributes_of(parts)
        self._generators: dict[str, Any] = {}
        self.search()
        self.initial = self.read()
        self._lists = self._sample_lists()

    def search(self) -> bool:
        """Find the generators again. Returns whether the code has made any since the last time."""
        known = self._generators
        self._generators = dict(find_generators(self._parts))
        return any(known.get(path) is not generator for path, generator in self._generators.items())

    def read(self) -> Values:
        values = dict(self._globals.read())
        for path, generator in self._generators.items():
            values[f"generator {path}"] = rng.to_bytes(generator)
        pid = os.getpid()  # Code that has noted it, to tell when it has been forked, must find its present one.
        for path, attributes in self._attributes.items():
            for name, value in attributes.items():
                if type(value) in _NUMBERS and value != pid and abs(value) < 2**63:
                    values[f"number {path} {name}"] = value
        return values

    def read_own(self) -> Values:
        """Those that are not global, and that have changed since the start."""
        return {name: one for name, one in changes(self.initial, self.read()).items() if name not in _GLOBAL}

    def write_own(self, values: Values) -> None:
        """The inverse of `read_own`."""
        self.write({name: one for name, one in self.initial.items() if name not in _GLOBAL} | values)

    def write(self, values: Values) -> None:
        if any(name in values for name in _GLOBAL):
            self._globals.load(SavedItem(self._globals.read() | values, ""))
        if self.lacks_generators(values):
            self.search()
        for name, value in values.items():
            kind, _, path = name.partition(" ")
            holder, _, attribute = path.partition(" ")
            if kind == "generator" and path in self._generators:
                rng.from_bytes(self._generators[path], value)
            elif kind == "number" and holder in self._attributes:
                self._attributes[holder][attribute] = value

    def lacks_generators(self, values: Values) -> bool:
        return any(name.startswith("generator ") and name.partition(" ")[2] not in self._generators for name in values)

    def have_lists_changed(self) -> bool:
        """Whether the code has, say, shuffled a list where it lies, so that each pass builds on the last one's."""
        return self._sample_lists() != self._lists

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        before = self.read()
        try:
            yield
        finally:
            self.write(before)

    def _sample_lists(self) -> list[Any]:
        samples: list[Any] = []
        for attributes in self._attributes.values():
            for value in attributes.values():
                if isinstance(value, list):
                    samples.append(list(map(id, value[:_LIST_SAMPLE])))
                elif isinstance(value, np.ndarray):
                    samples.append(value.flat[:_LIST_SAMPLE].tobytes())
        return samples


class DrawLog:
    """For each step of a pass, what it found in the variables that it changed.

    A value is left out if the step before left it so. Most logs therefore have one entry, for the shuffle. One that
    shares a generator with the model keeps its first entries, and its latest `length`.
    """

    def __init__(self, variables: LoaderVariables, length: int) -> None:
        self.entries: dict[int, Values] = {}
        self.steps = 0
        self.after: Values = {}  # All of the variables, as the last step left them.
        self._variables = variables
        self._length = length
        self._left: Values = {}

    def run(self, step: Callable[[], T]) -> T:
        before = self._variables.read()
        told = changes(self.after, before) if self.steps == 1 else {}  # A trainer may call `set_epoch` after `iter`.
        told = {name: value for name, value in told.items() if name.startswith("number ")}
        try:
            return step()
        finally:
            self.after = self._variables.read()
            found = overwritten(before, self.after)
            if entry := told | changes(self._left, found):
                self.entries[self.steps] = entry
            if len(self.entries) > self._length + 3:
                del self.entries[list(self.entries)[3]]
            self._left.update({name: self.after[name] for name in found})
            self.steps += 1

    def replay(self, number: int, step: Callable[[], T]) -> T:
        """Nothing else may draw between the steps of a replay."""
        if number in self.entries:
            self._variables.write(self.entries[number])
        return step()


def changes(before: Values, after: Values) -> Values:
    """The new values of the variables that differ."""
    return {name: value for name, value in after.items() if before.get(name) != value}


def overwritten(before: Values, after: Values) -> Values:
    """Their old values."""
    return changes(after, before)


def _attributes_of(parts: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The live attributes of each part, and of what it wraps."""
    found: dict[str, dict[str, Any]] = {}
    pending = list(parts.items())
    while pending:
        path, part = pending.pop(0)
        attributes = getattr(part, "__dict__", None)
        if type(attributes) is dict and not any(attributes is known for known in found.values()):
            found[path] = attributes
            pending += [(f"{path}.{name}", attributes[name]) for name in _WRAPPED if name in attributes]
    return found
