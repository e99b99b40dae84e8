"""Grouping a reduction's leaves by dtype. A loop reduces the same shapes at every step, so plans are cached."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from dualplane.collectives.reduce.arithmetic import Recipe, recipe_for

NUMBER = "a number"
NOTHING = "None"

# All that ranks must agree on about a leaf: a tensor's dtype, its shape and whether it is on the GPU.
Form = tuple[torch.dtype, tuple[int, ...], bool] | str


class ReducedValue(NamedTuple):
    """A run of leaves whose result goes to one place. reduce_scatter has one for each rank."""

    structure: bytes  # which ranks must agree on
    leaves: int
    dst: int | None  # the rank that gets its result, or None for all


class DtypeGroup(NamedTuple):
    """The tensors that are reduced together: those of one dtype, device and destination."""

    recipe: Recipe
    on_device: bool
    dst: int | None
    indices: list[int]  # among the leaves
    nbytes: int  # once they are widened

    def is_for(self, rank: int) -> bool:
        return self.dst is None or self.dst == rank

    def inputs(self, leaves: Sequence[Any]) -> list[Tensor]:
        return [leaves[index] for index in self.indices]

    def outputs(self, totals: Mapping[int, Any], rank: int) -> list[Tensor]:
        return [totals[index] for index in self.indices] if self.is_for(rank) else []


class ReductionPlan(NamedTuple):
    """The grouping of a reduction's leaves, which all ranks must share."""

    digest: bytes  # equal on two ranks just if they can reduce together
    op: str
    numbers: list[int]  # the indices of the leaves that are Python numbers
    groups: list[DtypeGroup]


@functools.lru_cache(maxsize=256)
def plan_for(
    values: tuple[ReducedValue, ...], forms: tuple[Form, ...], op: str, scaled: bool, wrapping: tuple[int, ...]
) -> ReductionPlan:
    """`wrapping` are the indices of the leaves that, if they are integers, are added up in their own dtype."""
    wraps = set(wrapping)
    dsts = [value.dst for value in values for _ in range(value.leaves)]
    groups: dict[tuple[Recipe, bool, int | None], dict[int, int]] = {}
    for index, form in enumerate(forms):
        if not isinstance(form, str):
            dtype, shape, on_device = form
            recipe = recipe_for(dtype, op, scaled, index in wraps)
            groups.setdefault((recipe, on_device, dsts[index]), {})[index] = math.prod(shape) * recipe.working.itemsize
    # The cache takes a torch.Size for the equal tuple, so the digest must not tell them apart either.
    plain = [form if isinstance(form, str) else (form[0], tuple(form[1]), form[2]) for form in forms]
    return ReductionPlan(
        digest=xxhash.xxh3_128_digest(repr((values, plain, wrapping, list(groups))).encode()),
        op=op,
        numbers=[index for index, form in enumerate(forms) if form == NUMBER],
        groups=[DtypeGroup(*key, list(sizes), sum(sizes.values())) for key, sizes in groups.items()],
    )


def describe_form(form: Form) -> str:
    if isinstance(form, str):
        return f"is {form}"
    dtype, shape, on_device = form
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}{' on the GPU' if on_device else ''}"
