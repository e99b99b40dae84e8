"""Checking that every rank wraps the same module in the same way."""

import itertools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import nn

from dualplane.context import CommContext, communicator_of
from dualplane.formatting import disagreement, ranks_by_value

_PER_RANK_OPTIONS = ("device_ids", "output_device")


def describe(
    module: nn.Module, ignored: Container[str], buffers: Iterable[str], options: Mapping[str, Any]
) -> Iterator[str]:
    """One line for each thing that ranks must have in common. Buffers follow rank 0, so only their names count."""
    first_names: dict[int, str] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if name not in ignored:
            first = first_names.setdefault(id(parameter), name)
            traits = describe_parameter(parameter) if first == name else f"tied to {first!r}"
            yield f"parameter {name!r} {traits}"
    yield "no more parameters"
    yield from (f"buffer {name!r}" for name in sorted(buffers))
    yield "no more buffers"
    for name, value in sorted(options.items()):
        if name not in _PER_RANK_OPTIONS and isinstance(value, bool | int | float):
            yield f"{name}={value}"


def check_same(ctx: CommContext, lines: list[str]) -> None:
    """Raise a MismatchError on every rank that shows the first line on which ranks differ."""
    with communicator_of(ctx).labelled("DDP"):
        digests = ctx.all_gather(xxhash.xxh3_128_digest("\n".join(lines).encode()))
        if len(set(digests)) == 1:
            return
        is_first = digests.index(digests[ctx.rank]) == ctx.rank  # one rank sends each version of the module
        versions = ctx.all_gather(lines if is_first else [])
    rows = itertools.zip_longest(*(versions[digests.index(digest)] for digest in digests), fillvalue="no more options")
    sides = ranks_by_value(next(row for row in rows if len(set(row)) > 1))
    rule = "Every rank must build the same parameters in the same order, and pass DDP the same options."
    raise disagreement("the module that DDP wraps", sides, rule)


def describe_parameter(parameter: torch.Tensor) -> str:
    if nn.parameter.is_lazy(parameter):
        return "not initialised"
    text = f"{str(parameter.dtype).removeprefix('torch.')}{list(parameter.shape)} on {parameter.device.type}"
    if not parameter.requires_grad:
        return f"{text}, frozen"
    if parameter.layout == torch.strided and not parameter.is_contiguous():  # the reducer lays gradients out by stride
        return f"{text}, strides {parameter.stride()}"
    return text


def summarize(lines: list[str], before: Sequence[str] = ()) -> str:
    """A short text that differs where `lines` do, and names the first change since `before`."""
    old = set(before)
    now = set(lines)
    changes = [f": {line}" for line in lines if line not in old]
    changes += [f": no {line}" for line in before if line not in now]
    digest = xxhash.xxh32_hexdigest("\n".join(lines).encode())
    return f"[{len(lines)} in all, {digest}{changes[0] if changes else ''}]"
