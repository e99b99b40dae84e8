"""Turning a failed agree round into one error, the same on every rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import msgpack

from dualplane import errors
from dualplane.collectives.handshake import SIGNATURE_BYTES, Handshake
from dualplane.formatting import minority, name_ranks

_SIGNATURE = b"conflict"[:SIGNATURE_BYTES]
_MOST_SIDES = 6
_MOST_REPORTS = 64
_LONGEST_PROBLEM = 4000
_LONGEST_DEED = 200
_UNTOLD = (("", ""),)  # stands for leaves that were left out


class Report(NamedTuple):
    """What one rank was doing."""

    call: str  # all_reduce(op="sum")
    site: str
    leaves: tuple[tuple[str, str], ...] = ()  # of a reduction: each path, and what is there
    problem: str = ""  # why this rank cannot go on, whatever the others do
    kind: str = "MismatchError"
    can_adapt: bool = False  # whether its reduction may yet be made to fit the other ranks'

    def with_problem(self, error: errors.DualplaneError) -> Report:
        return self._replace(problem=str(error)[:_LONGEST_PROBLEM], kind=type(error).__name__)


Sides = dict[Report, list[int]]


def trade(agreement: Handshake, rank: int, report: Report) -> Sides:
    """Trade reports, which every rank does after a conflict. Ranks that did the same share one."""
    _, shares = agreement.fold(_SIGNATURE, 0, _pack({report: [rank]}), lambda shares: _pack(_unpack(shares)))
    return _unpack(shares)


def is_worth_adapting(sides: Sides) -> bool:
    """Whether all ranks are in the same reduction, and some may be able to make their values fit."""
    is_one_call = len({report.call for report in sides}) == 1 and not any(report.problem for report in sides)
    return is_one_call and any(report.can_adapt for report in sides)


def explain(sides: Sides, when: str) -> errors.DualplaneError:
    if troubled := {report: ranks for report, ranks in sides.items() if report.problem}:
        return _explain_problems(troubled, sides, when)
    if len({report.call for report in sides}) > 1:
        details = dict.fromkeys(sides, "")
        remedy = "Every rank must make the same calls in the same order, with the same root and op."
    else:
        details, remedy = _first_difference(sides)
    by_deed: dict[tuple[str, str], list[int]] = {}
    for report, ranks in sides.items():
        by_deed.setdefault((report.call, details[report]), []).extend(ranks)
    lines = [f"ranks disagree on {when}", *table(sides, details), remedy]
    return errors.MismatchError("\n".join(lines), minority(list(by_deed.values())))


def _explain_problems(troubled: Sides, sides: Sides, when: str) -> errors.DualplaneError:
    blamed = [rank for ranks in troubled.values() for rank in ranks]
    lines = [f"{name_ranks(blamed)} could not make {when}, so nothing was delivered"]
    lines += table(sides)
    for report, ranks in list(troubled.items())[: _MOST_SIDES // 2]:
        lines.append(f"On {name_ranks(ranks)}: {report.problem}")
    kinds = {report.kind for report in troubled}
    kind = next((kind for kind in (errors.EncodeError, errors.DecodeError) if kind.__name__ in kinds), None)
    return (kind or errors.MismatchError)("\n".join(lines), blamed)


def _first_difference(sides: Sides) -> tuple[dict[Report, str], str]:
    """What each side has at the first place where the reduced values differ, and the remedy."""
    leaves = {report: dict(report.leaves) for report in sides if report.leaves != _UNTOLD}
    for path in dict.fromkeys(path for held in leaves.values() for path in held):
        found = {report: held.get(path) for report, held in leaves.items()}
        if len(set(found.values())) > 1:
            details = dict.fromkeys(sides, "(other values)")
            details |= {report: f"{path} {leaf}" if leaf else f"no {path}" for report, leaf in found.items()}
            if None in found.values():
                return (
                    details,
                    "Reduced values need the same keys on every rank. To collect any values, use all_gather.",
                )
            return details, (
                "Reduced tensors need one shape, dtype and device type on every rank. "
                "To collect ragged tensors, use all_gather."
            )
    return dict.fromkeys(sides, ""), "Reduced values need one structure on every rank. To collect any, use all_gather."


def table(sides: Sides, details: dict[Report, str] | None = None) -> list[str]:
    """A line for each thing that ranks did, the commonest first."""
    rows: dict[tuple[str, str], list[int]] = {}
    for report, ranks in sides.items():
        deed = f"{_clipped(report.call)}  {_clipped(details[report]) if details else ''}".rstrip()
        rows.setdefault((deed, report.site), []).extend(ranks)
    ordered = sorted(rows.items(), key=lambda row: (-len(row[1]), min(row[1])))
    shown = [(f"{name_ranks(ranks)}:", deed, site) for (deed, site), ranks in ordered[:_MOST_SIDES]]
    widths = [max(len(row[column]) for row in shown) for column in (0, 1)]
    lines = [f"  {who:<{widths[0]}} {deed:<{widths[1]}}   at {site}" for who, deed, site in shown]
    if rest := [rank for _, ranks in ordered[_MOST_SIDES:] for rank in ranks]:
        lines.append(f"  {name_ranks(rest)}: something else again")
    return lines


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_DEED else f"{text[: _LONGEST_DEED // 2]}...{text[-_LONGEST_DEED // 2 :]}"


def _pack(sides: Sides) -> bytes:
    """If nearly every rank differs, the leaves of the first few tell the story, and the round stays small."""
    kept = [(report if index < _MOST_REPORTS else report._replace(leaves=report.leaves and _UNTOLD), ranks)
            for index, (report, ranks) in enumerate(sides.items())]  # fmt: skip
    return bytes(msgpack.packb(kept, unicode_errors="backslashreplace"))


def _unpack(shares: Sequence[bytes]) -> Sides:
    sides: Sides = {}
    for share in shares:
        for report, ranks in msgpack.unpackb(share, use_list=False):
            sides.setdefault(Report(*report), []).extend(ranks)
    return sides
