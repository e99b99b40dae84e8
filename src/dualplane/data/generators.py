"""The random generators that loading a sample may draw from: finding them, seeding them, and putting them back."""

import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from dualplane import rng
from dualplane.codec import get_attributes, is_user_module
from dualplane.data.order import hash_words

_LONGEST = 1024  # A longer container holds samples, not transforms.
_MOST_OBJECTS = 20_000
_OPAQUE = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor, ModuleType)
_NUMPY_GLOBAL: Any = np.random.get_state.__self__  # type: ignore[attr-defined]
_PYTHON_GLOBAL: Any = random.getstate.__self__  # type: ignore[attr-defined]
_GLOBAL = (_PYTHON_GLOBAL, _NUMPY_GLOBAL, torch.default_generator)
_SEED_GLOBAL: Any = (random.seed, np.random.seed, torch.default_generator.manual_seed)  # numpy's takes any algorithm.


class Generators:
    """The global generators, and those that `holders` lead to, as one epoch seeds them."""

    def __init__(self, seed: int, epoch: int, holders: Mapping[str, Any]) -> None:
        self.key = seed, epoch
        self._own = list(find_generators(holders))
        self._all = [*_GLOBAL, *(generator for _, generator in self._own)]

    def __len__(self) -> int:
        return len(self._all)

    def seed(self, index: object) -> None:
        """Seed them for a sample's index, or for whatever else has a `repr` that is the same in every process."""
        # One word each: numpy and torch share an algorithm, and would draw the same bits from the same seed.
        for seed, word in zip(_SEED_GLOBAL, hash_words("sample", *self.key, index), strict=False):
            seed(word)
        for path, generator in self._own:
            _seed(generator, hash_words(path, *self.key, index)[0])

    def have_drawn(self, index: object) -> bool:
        """Whether anything has drawn from them since `seed(index)`. They are left as that call leaves them."""
        draws = list(map(_draw, self._all))
        self.seed(index)
        undisturbed = list(map(_draw, self._all))
        self.seed(index)
        return draws != undisturbed

    def get_states(self) -> list[Any]:
        return list(map(_state_of, self._all))

    def set_states(self, states: list[Any]) -> None:
        for generator, state in zip(self._all, states, strict=True):
            rng.set_state(generator, state)

    @contextmanager
    def restored(self) -> Iterator[None]:
        states = self.get_states()
        try:
            yield
        finally:
            self.set_states(states)


def _state_of(generator: Any) -> Any:
    state = rng.get_state(generator)
    if isinstance(generator, np.random.RandomState) and state["bit_generator"] == "MT19937":
        state["state"]["key"] = state["state"]["key"].tolist()  # numpy reads it back by items, far faster from a list
    return state


def _seed(generator: Any, word: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(word).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(word)
    else:
        generator.seed(word)


def _draw(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return torch.rand((), dtype=torch.float64, device="cpu", generator=generator).item()
    return generator.random_raw() if isinstance(generator, np.random.BitGenerator) else generator.random()


def _can_be_seeded(thing: Any) -> bool:
    cls = type(thing)
    if issubclass(cls, np.random.RandomState):
        return bool(rng.get_state(thing)["bit_generator"] == "MT19937")
    if issubclass(cls, torch.Generator):
        return bool(thing.device.type == "cpu")
    return issubclass(cls, np.random.BitGenerator | random.Random) and not issubclass(cls, random.SystemRandom)


def find_generators(holders: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each generator with its shortest path, which is the same in every process. None of the holders' code runs."""
    queue = deque(holders.items())
    seen = {id(thing): thing for thing in (*_GLOBAL, *holders.values())}
    classes: set[type] = set()
    while queue:
        path, thing = queue.popleft()
        if _can_be_seeded(thing):
            yield path, thing
        elif len(seen) < _MOST_OBJECTS:
            for name, part in _parts(thing, classes):
                if not issubclass(type(part), _OPAQUE) and id(part) not in seen:
                    seen[id(part)] = part
                    queue.append((f"{path}.{name}", part))


def _parts(thing: Any, classes: set[type]) -> Iterator[tuple[object, Any]]:
    """What code that is given `thing` can reach in one step. The members of `classes` have been listed before."""
    cls = type(thing)
    if issubclass(cls, np.random.Generator):
        yield "bits", thing.bit_generator
    elif cls is FunctionType:
        yield from _variables(thing)
    elif cls in (MethodType, BuiltinMethodType):
        yield "self", thing.__self__
    elif cls in (staticmethod, classmethod):
        yield "function", thing.__func__
    elif issubclass(cls, type):
        yield from vars(thing).items() if is_user_module(sys.modules.get(thing.__module__)) else ()
    elif cls is partial:
        yield from enumerate([thing.func, thing.args, thing.keywords])
    else:
        with suppress(AttributeError, TypeError):  # Some types that are written in C hide their `__dict__`.
            yield from get_attributes(thing).items()
        yield from _items(thing)
        if cls not in classes:
            classes.add(cls)
            yield from (
                member for base in cls.__mro__ if base.__module__ != "builtins" for member in vars(base).items()
            )


def _items(container: Any) -> Iterable[tuple[object, Any]]:
    """The items of a short dict, list or tuple, each with a name that no process gives otherwise."""
    base: Any = next((base for base in (dict, list, tuple) if issubclass(type(container), base)), None)
    if base is None or base.__len__(container) > _LONGEST:
        return ()
    if base is dict:
        return [(key if type(key) is str else at, item) for at, (key, item) in enumerate(dict.items(container))]
    return enumerate(base.__iter__(container))


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Its defaults, its closure and the globals that it names, also in other modules if those are no libraries."""
    yield "defaults", function.__defaults__
    yield "keywords", function.__kwdefaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents
    names = list(_names(function.__code__))
    for name in names:
        value = function.__globals__.get(name)
        if type(value) is ModuleType and is_user_module(value):
            yield from ((f"{name}.{member}", vars(value).get(member)) for member in names)
        elif (
            type(value) is not FunctionType
            or value.__globals__ is function.__globals__
            or is_user_module(sys.modules.get(value.__module__))
        ):
            yield name, value


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names(constant)
