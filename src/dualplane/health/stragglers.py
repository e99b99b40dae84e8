"""Who holds a job up, from what each rank says of its own waits.

A rank often waits for one that is itself waiting, as one host's leader does for another's. The blame is then passed on.
"""

from collections import defaultdict
from collections.abc import Mapping

from dualplane.health.status import Period, RankReport, Waits, join_periods

_STALL_SECONDS = 0.25  # a present wait that is shorter says nothing
_RECENT_PERIODS = 5  # which are the last 10 s
_LATE_PERIODS = 3  # in a row, since one long wait does not make a rank slow
_LATE_SHARE = 0.02  # of a period, which a late rank costs the others
_NOISE_SECONDS = 0.025  # on top of that
_NOISE_IN_CALLS = 0.05  # likewise, as a share of the time in calls, which is never quite equal

Reports = Mapping[int, RankReport]


def awaited_seconds(reports: Reports) -> Waits:
    """How long each rank has lately been waited for, by the rank that has waited longest for it."""
    waits = {rank: join_periods(report.periods[:_RECENT_PERIODS]).waits for rank, report in reports.items()}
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
    by_age = zip(*(report.periods for report in reports.values()), strict=True)
    periods = [_lateness(dict(zip(reports, each, strict=True))) for each in by_age]
    for start in range(len(periods) - _LATE_PERIODS + 1):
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


def _lateness(periods: Mapping[int, Period]) -> Waits:
    """The ranks that were late in a period, and by how much.

    It takes both signs: a rank is waited for, and spends that much less time in calls than its waiter does. The first
    alone holds for a rank that only waits for a third, and for any two ranks, since messages take time.
    """
    late: Waits = {}
    for waiter in periods.values():
        for rank in waiter.waits.keys() & periods.keys():
            own = periods[rank]
            scale = own.seconds / waiter.seconds  # each rank has sampled by its own clock
            seconds = min(waiter.waits[rank] * scale, waiter.in_calls * scale - own.in_calls)
            if seconds >= _NOISE_SECONDS + _LATE_SHARE * own.seconds + _NOISE_IN_CALLS * own.in_calls:
                late[rank] = max(late.get(rank, 0.0), seconds)
    return late
