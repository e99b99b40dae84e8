"""How messages name ranks and sizes, lay out tables, and say that ranks disagree."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from dualplane.errors import MismatchError

K = TypeVar("K", bound=Hashable)

MOST_SIDES = 6  # of a disagreement, that a message spells out


def name_ranks(ranks: Iterable[int], most: int = 6) -> str:
    """Write ranks as `rank 1` or `ranks 0, 2-999`, with at most `most` runs spelled out."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:most])
    if len(runs) > most:
        text += f" and {sum(map(len, runs[most:]))} more"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def first_few(phrases: Sequence[str], most: int) -> str:
    """Up to `most` phrases in one line, and the number of the rest."""
    return "; ".join(phrases[:most]) + (f"; and {len(phrases) - most} more" if len(phrases) > most else "")


def format_bytes(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB"


def table(rows: Sequence[Sequence[str]], right: Collection[int] = (), gap: str = "  ") -> list[str]:
    """A line for each row, with the columns aligned: those whose numbers are in `right` to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'>' if column in right else '<'}{width}" for column, width in enumerate(widths)]
    return [gap.join(map(format, row, formats)).rstrip() for row in rows]


def ranks_by_value(values: Iterable[K]) -> dict[K, list[int]]:
    """The ranks that have each value, of `values` that are listed by rank."""
    sides: dict[K, list[int]] = {}
    for rank, value in enumerate(values):
        sides.setdefault(value, []).append(rank)
    return sides


def minority(sides: Iterable[Sequence[int]]) -> list[int]:
    """The ranks to blame in a disagreement: all but the largest side, or everybody if no side is largest."""
    ordered = sorted(sides, key=len, reverse=True)
    has_majority = len(ordered) > 1 and len(ordered[0]) > len(ordered[1])
    return [rank for side in ordered[has_majority:] for rank in side]


def list_sides(sides: Mapping[str, Sequence[int]]) -> list[str]:
    """A line for each text and its ranks, the commonest first."""
    ordered = sorted(sides.items(), key=lambda side: (-len(side[1]), min(side[1])))
    rows = [(f"  {name_ranks(ranks)}:", text) for text, ranks in ordered[:MOST_SIDES]]
    lines = table(rows, gap=" ")
    if rest := [rank for _, ranks in ordered[MOST_SIDES:] for rank in ranks]:
        lines.append(f"  {name_ranks(rest)}: something else again")
    return lines


def disagreement(
    subject: str, sides: Mapping[str, Sequence[int]], remedy: str, blamed: Iterable[int] | None = None
) -> MismatchError:
    """The error for ranks that differ. `sides` has the ranks under what each has. By default it blames the minority."""
    lines = [f"ranks disagree on {subject}", *list_sides(sides), remedy]
    return MismatchError("\n".join(lines), minority(sides.values()) if blamed is None else blamed)
