"""Who holds a job up, from what each rank says of its own waits.

A rank often waits for one that is itself waiting, as for its host's leader. The blame is then passed on.
"""

from collections import defaultdict
from collections.abc import Mapping

from dualplane.health.status import RankReport, Waits

_STALL_SECONDS = 0.25  # a present wait that is shorter says nothing
_RECENT_PERIODS = 5  # which are the last 10 s
_LATE_PERIODS = 3  # in a row, since one long wait does not make a rank slow
_LATE_SHARE = 0.02  # of a period: how much longer a late rank is waited for than it waits
_NOISE_SECONDS = 0.025  # on top of that
_LATE_RATIO = 1.5  # likewise. Where calls take most of the time, every rank waits, and never quite equally.

Reports = Mapping[int, RankReport]


def awaited_seconds(reports: Reports) -> Waits:
    """How long each rank has lately been waited for, by the rank that has waited longest for it."""
    waits = _sum_waits(reports, slice(_RECENT_PERIODS))
    totals = {rank: sum(own.values()) for rank, own in waits.items()}
    awaited: Waits = defaultdict(float)
    for waiter, own in waits.items():
        for rank, seconds in own.items():
            passed_on = totals[rank] - waits[rank].get(waiter, 0) if rank in waits else 0
            awaited[rank] = max(awaited[rank], seconds - passed_on)
    for rank, seconds in _awaited_now(reports).items():
        awaited[rank] += seconds
    return awaited


def find_straggler(reports: Reports) -> int | None:
    """The rank that others are waiting for now, or else the one that has kept being late."""
    if stalls := {rank: seconds for rank, seconds in _awaited_now(reports).items() if seconds >= _STALL_SECONDS}:
        return max(stalls, key=stalls.__getitem__)
    count = min((len(report.periods) for report in reports.values()), default=0)
    periods = [_lateness(reports, period) for period in range(count)]
    for start in range(count - _LATE_PERIODS + 1):
        run = periods[start : start + _LATE_PERIODS]
        if late := [rank for rank in run[0] if all(rank in period for period in run)]:
            return max(late, key=lambda rank: sum(period[rank] for period in run))
    return None


def _awaited_now(reports: Reports) -> Waits:
    """Follow each present wait to a rank that waits for nobody, or does not answer. A cycle has none."""
    stalls = {rank: report.stall for rank, report in reports.items() if report.stall}
    awaited: Waits = defaultdict(float)
    for rank, seconds in stalls.values():
        seen = set()
        while rank in stalls and rank not in seen:
            seen.add(rank)
            rank = stalls[rank][0]
        if rank not in seen:
            awaited[rank] = max(awaited[rank], seconds)
    return awaited


def _lateness(reports: Reports, period: int) -> Waits:
    """The ranks that were late in a period, and by how much."""
    waits = _sum_waits(reports, slice(period, period + 1))
    longest: Waits = defaultdict(float)
    for own in waits.values():
        for rank, seconds in own.items():
            longest[rank] = max(longest[rank], seconds)
    late = {}
    for rank, report in reports.items():
        waited = sum(waits[rank].values())
        least = _LATE_SHARE * report.periods[period][0] + _NOISE_SECONDS
        if longest[rank] >= max(waited + least, waited * _LATE_RATIO):
            late[rank] = longest[rank] - waited
    return late


def _sum_waits(reports: Reports, periods: slice) -> dict[int, Waits]:
    """By the rank that waited."""
    totals: dict[int, Waits] = {rank: defaultdict(float) for rank in reports}
    for rank, report in reports.items():
        for _, waits in report.periods[periods]:
            for peer, seconds in waits.items():
                totals[rank][peer] += seconds
    return totals
