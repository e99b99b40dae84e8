"""Saying how a value would travel, without sending it."""

from typing import Any, NamedTuple

from dualplane.codec import Codec
from dualplane.formatting import table


class Route(NamedTuple):
    """One leaf of a value."""

    path: str
    plane: str  # "control" or "data"
    bytes: int
    what: str


class Explanation(list[Route]):
    """A list of routes that prints as a table."""

    def __str__(self) -> str:
        rows = [("path", "plane", "bytes", "what"), *((r.path, r.plane, f"{r.bytes:,}", r.what) for r in self)]
        for plane in sorted({route.plane for route in self}):
            rows.append(("total", plane, f"{sum(route.bytes for route in self if route.plane == plane):,}", ""))
        return "\n".join(table(rows, right=[2]))

    __repr__ = __str__


def explain(codec: Codec, value: Any, has_nccl: bool) -> Explanation:
    routes = Explanation()
    for path, spec, nbytes in codec.leaves(value):
        if spec is None:
            routes.append(Route(path, "control", nbytes, "in the skeleton"))
            continue
        what = f"{str(spec.dtype).removeprefix('torch.')}[{', '.join(map(str, spec.shape))}]"
        if spec.on_device:
            what += " over NCCL" if has_nccl else " staged through the CPU"
        if spec.nbytes and not nbytes:
            what += ", tied to an earlier one"
        routes.append(Route(path, "data" if spec.on_device and has_nccl else "control", nbytes, what))
    return routes
