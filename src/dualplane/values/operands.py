"""The leaves of a reduction: checking them, and turning them into tensors and numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualplane import _torch
from dualplane.codec import Codec, Tree, describe, flatten, unwrapped
from dualplane.collectives.reduce import scalars
from dualplane.collectives.reduce.arithmetic import Recipe, is_ordinary, recipe_for
from dualplane.collectives.reduce.plans import (
    NOTHING,
    NUMBER,
    Form,
    ReducedValue,
    ReductionPlan,
    describe_form,
    plan_for,
)
from dualplane.errors import EncodeError, raise_if_interruption
from dualplane.memory.strides import lacks_memory
from dualplane.system.collector import uncollected


class Operands:
    """The leaves of one value for each of `dsts`, as one list. Raises EncodeError if some cannot be reduced.

    `originals` are the leaves as they were given. In `leaves`, arrays are tensors, and each tensor is an object of its
    own with no history.
    """

    @uncollected
    def __init__(
        self, codec: Codec, values: Sequence[Any], dsts: Sequence[int | None], op: str, scale: float | None
    ) -> None:
        self.op = op
        self.scale = scale
        self.dsts = dsts
        self.is_on_device = codec.placement.holds
        self._codec = codec
        self.trees = [self._flatten(position, value) for position, value in enumerate(values)]
        self.originals = [leaf for tree in self.trees for leaf in tree.leaves]
        self.leaves: list[Any] = []
        self.sparse: list[int] = []  # the indices of the leaves that came as sparse tensors
        for leaf in self.originals:
            try:
                self.leaves.append(self._convert(leaf))
            except ValueError as error:
                raise_if_interruption(error)
                path = self.paths()[len(self.leaves)]
                raise EncodeError(f"{path} ({describe(leaf)}) cannot be reduced: {error}.") from None

    @uncollected
    def plan(self, wrapping: tuple[int, ...]) -> ReductionPlan:
        values = [
            ReducedValue(tree.key, len(tree.leaves), dst) for tree, dst in zip(self.trees, self.dsts, strict=True)
        ]
        return plan_for(tuple(values), tuple(map(self._form, self.leaves)), self.op, self.scale is not None, wrapping)

    def recipe(self, dtype: torch.dtype, wraps: bool = False) -> Recipe:
        return recipe_for(dtype, self.op, self.scale is not None, wraps)

    def paths(self) -> list[str]:
        return [self._path(position, path) for position, tree in enumerate(self.trees) for path in tree.paths()]

    def descriptions(self) -> tuple[tuple[str, str], ...]:
        """Each place and what is there, in words that are equal on two ranks just if the reduction could go on."""
        rows = [(path, self._describe(leaf)) for path, leaf in zip(self.paths(), self.leaves, strict=True)]
        for position, tree in enumerate(self.trees):
            rows += [(f"type({self._path(position, path)})", f"is {name}") for path, name in tree.containers()]
        return tuple(rows)

    def _path(self, position: int, path: str) -> str:
        return path if len(self.dsts) == 1 else path.replace("value", f"values[{position}]", 1)

    def _flatten(self, position: int, value: Any) -> Tree:
        try:
            return flatten(value)
        except EncodeError as error:
            raise rename_paths(error, self._path(position, "value")) from error.__cause__

    def _convert(self, leaf: Any) -> Any:
        """Raises ValueError, with the reason, for a leaf that cannot be reduced."""
        if leaf is None or type(leaf) in scalars.TYPES:
            if type(leaf) is complex:
                self.recipe(torch.complex128)
            return leaf
        if isinstance(leaf, Tensor):
            if _torch.is_under_transform(leaf):
                raise ValueError("it belongs to a torch.func transform. Reduce outside it, or use torch.autograd")
            leaf = leaf if type(leaf) is Tensor else unwrapped(leaf)
            if not (is_ordinary(leaf) and (leaf.is_cpu or self.is_on_device(leaf))):
                raise ValueError(self._objection_to(leaf))
            if leaf.layout is not torch.strided:
                self.sparse.append(len(self.leaves))
            elif lacks_memory(leaf):
                if not _torch.is_symbolic_zero(leaf):
                    raise ValueError(self._objection_to(leaf))
                [leaf] = self._codec.split(leaf)[1]
            tensor = leaf.detach()
        elif type(leaf) is np.ndarray or isinstance(leaf, np.generic | np.memmap):
            tensor = _from_numpy(np.asarray(leaf))
        else:
            raise ValueError("leaves are tensors, numpy arrays and numbers. Leave it out, or use all_gather")
        self.recipe(tensor.dtype)
        return tensor

    def _objection_to(self, tensor: Tensor) -> str:
        """The codec knows the remedy for each kind of tensor that cannot travel."""
        try:
            self._codec.split(tensor)
        except EncodeError as error:
            return str(error).rstrip(".")
        return "only ordinary tensors are reduced. Pass tensor.as_subclass(torch.Tensor), or the tensors inside it"

    def _form(self, leaf: Any) -> Form:
        if isinstance(leaf, Tensor):
            return leaf.dtype, leaf.shape, self.is_on_device(leaf)
        return NOTHING if leaf is None else NUMBER

    def _describe(self, leaf: Any) -> str:
        text = describe_form(self._form(leaf))
        if isinstance(leaf, Tensor) and self.recipe(leaf.dtype) != recipe_for(leaf.dtype, self.op, False):
            return f"{text} with scale="
        return text


def rename_paths(error: EncodeError, name: str) -> EncodeError:
    """The error, with paths that start at `name` (such as `values[1]`) and not at `value`."""
    error.args = (str(error).replace("value", name, 1),)
    return error


def _from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    """Shares the array's memory where torch can."""
    if array.dtype.kind not in "biufc" or array.dtype in (np.longdouble, np.clongdouble):
        raise ValueError("torch has no arithmetic on this dtype. Convert it first, or use all_gather")
    is_regular = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (is_regular and array.dtype.isnative and array.flags.writeable and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array.view(array.dtype.name))
