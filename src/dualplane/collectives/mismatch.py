"""Turning a handshake that ended in a conflict into one error, the same on every rank."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgpack

from dualplane.collectives.handshake import Handshake
from dualplane.errors import DecodeError, DualplaneError, EncodeError, MismatchError
from dualplane.formatting import disagreement, list_sides, minority, name_ranks, table

LAUNCHED = "launched"
SURVEYING = "surveying"

_SIGNATURE = b"conflict"
_MOST_PROBLEMS = 3
_MOST_REPORTS = 64
_LONGEST_PROBLEM = 4000
_LONGEST_CALL = 200
_OMITTED = (("", ""),)  # stands for leaves that were left out

_SAME_CALLS = "Every rank must make the same calls in the same order, with matching arguments."
_SAME_KEYS = "Reduced values need the same keys on every rank. To collect any values, use all_gather."
_SAME_STRUCTURE = "Reduced values need one structure on every rank. To collect any, use all_gather."
_SAME_FORMS = (
    "Reduced tensors need one shape, dtype and device type on every rank. To collect ragged tensors, use all_gather."
)


class StagedInstead(MismatchError):
    """Some ranks were about to connect NCCL for a call that the others do not make so. All now make it without."""


class CallReport(NamedTuple):
    """One rank's account of the call that it was making when the ranks disagreed."""

    call: str  # all_reduce(op="sum")
    site: str  # train.py:88
    leaves: tuple[tuple[str, str], ...] = ()  # of a reduction: each path, and what is there
    problem: str = ""  # why this rank cannot go on, whatever the others do
    kind: str = "MismatchError"
    can_adapt: bool = False  # whether its reduction may yet be made to fit the other ranks'
    stage: str = ""  # LAUNCHED or SURVEYING, for a call of the backend's on GPU tensors

    def with_problem(self, error: DualplaneError) -> CallReport:
        return self._replace(problem=str(error)[:_LONGEST_PROBLEM], kind=type(error).__name__)


Sides = dict[CallReport, list[int]]  # each report, and the ranks that gave it


def exchange_reports(handshake: Handshake, rank: int, report: CallReport) -> Sides:
    """The second round, which every rank makes after a conflict."""
    _, shares = handshake.reduce(_SIGNATURE, 0, _pack({report: [rank]}), lambda shares: _pack(_unpack(shares)))
    return _unpack(shares)


def explain(sides: Sides, when: str) -> DualplaneError:
    """The error that every rank raises. `when` is, say, "call 7"."""
    if any(report.problem for report in sides):
        return _explain_problems(sides, when)
    if len({report.call for report in sides}) > 1:
        details = dict.fromkeys(sides, "")
        remedy = _SAME_CALLS
    else:
        details, remedy = _first_difference(sides)
    alike: dict[tuple[str, str], list[int]] = {}  # the same call on another line is no fault
    for report, ranks in sides.items():
        alike.setdefault((report.call, details[report]), []).extend(ranks)
    return disagreement(when, describe_sides(sides, details), remedy, minority(alike.values()))


def describe_sides(sides: Sides, details: Mapping[CallReport, str] | None = None) -> dict[str, list[int]]:
    """The ranks under a line of text for each thing that they did."""
    details = details or {}
    rows = [(f"{_clip(side.call)}  {_clip(details.get(side, ''))}".rstrip(), f"at {side.site}") for side in sides]
    described: dict[str, list[int]] = {}
    for line, ranks in zip(table(rows, gap="   "), sides.values(), strict=True):
        described.setdefault(line, []).extend(ranks)
    return described


def _explain_problems(sides: Sides, when: str) -> DualplaneError:
    troubled = [report for report in sides if report.problem]
    blamed = [rank for report in troubled for rank in sides[report]]
    lines = [f"{name_ranks(blamed)} could not make {when}, so nothing was delivered"]
    lines += list_sides(describe_sides(sides))
    lines += [f"On {name_ranks(sides[report])}: {report.problem}" for report in troubled[:_MOST_PROBLEMS]]
    kinds = {report.kind for report in troubled}
    kind = next((kind for kind in (EncodeError, DecodeError) if kind.__name__ in kinds), MismatchError)
    return kind("\n".join(lines), blamed)


def _first_difference(sides: Sides) -> tuple[dict[CallReport, str], str]:
    """What each side has at the first place where the reduced values differ, and the remedy."""
    leaves = {report: dict(report.leaves) for report in sides if report.leaves != _OMITTED}
    for path in dict.fromkeys(path for held in leaves.values() for path in held):
        found = {report: held.get(path) for report, held in leaves.items()}
        if len(set(found.values())) > 1:
            details = dict.fromkeys(sides, "(other values)")
            details |= {report: f"{path} {leaf}" if leaf else f"no {path}" for report, leaf in found.items()}
            return details, _SAME_KEYS if None in found.values() else _SAME_FORMS
    return dict.fromkeys(sides, ""), _SAME_STRUCTURE


def _clip(text: str) -> str:
    half = _LONGEST_CALL // 2
    return text if len(text) <= _LONGEST_CALL else f"{text[:half]}...{text[-half:]}"


def _pack(sides: Sides) -> bytes:
    """If nearly every rank differs, the leaves of the first few tell the story, and the round stays small."""
    items = list(sides.items())
    rest = [(report._replace(leaves=report.leaves and _OMITTED), ranks) for report, ranks in items[_MOST_REPORTS:]]
    return bytes(msgpack.packb(items[:_MOST_REPORTS] + rest, unicode_errors="backslashreplace"))


def _unpack(shares: Sequence[bytes]) -> Sides:
    sides: Sides = {}
    for share in shares:
        for report, ranks in msgpack.unpackb(share, use_list=False):
            sides.setdefault(CallReport(*report), []).extend(ranks)
    return sides
