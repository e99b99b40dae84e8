"""Grouping a reduction's leaves into runs. A loop reduces the same forms at every step, so plans are cached."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
import xxhash

from dualplane.collectives.reduce.arithmetic import Recipe, recipe_for

NUMBER, NOTHING = "a number", "None"

# All that ranks must agree on about a leaf: a tensor's dtype, its shape and whether it is on the device.
Form = tuple[torch.dtype, tuple[int, ...], bool] | str


class Part(NamedTuple):
    """One value of a reduction."""

    structure: bytes
    leaves: int
    dst: int | None  # the rank that gets its result, or None for all


class Run(NamedTuple):
    """Tensors that are reduced together."""

    recipe: Recipe
    on_device: bool
    dst: int | None
    indices: list[int]
    nbytes: int  # once they are widened

    def is_for(self, rank: int) -> bool:
        return self.dst is None or self.dst == rank


class Plan(NamedTuple):
    digest: bytes  # equal on two ranks just if they can reduce together
    numbers: list[int]
    runs: list[Run]


@functools.lru_cache(maxsize=256)
def plan_for(
    parts: tuple[Part, ...], forms: tuple[Form, ...], op: str, scaled: bool, wrapping: tuple[int, ...]
) -> Plan:
    """`wrapping` are the indices of the integer leaves that are added up in their own dtype."""
    wraps = set(wrapping)
    dsts = [part.dst for part in parts for _ in range(part.leaves)]
    groups: dict[tuple[Recipe, bool, int | None], dict[int, int]] = {}
    for index, form in enumerate(forms):
        if not isinstance(form, str):
            dtype, shape, on_device = form
            recipe = recipe_for(dtype, op, scaled, index in wraps)
            groups.setdefault((recipe, on_device, dsts[index]), {})[index] = math.prod(shape) * recipe.working.itemsize
    return Plan(
        digest=xxhash.xxh3_128_digest(repr((parts, forms, wrapping, list(groups))).encode()),
        numbers=[index for index, form in enumerate(forms) if form == NUMBER],
        runs=[Run(*key, list(sizes), sum(sizes.values())) for key, sizes in groups.items()],
    )
