"""How a survey gets round a large job, and whom its reports blame."""

import contextlib
import socket

import pytest

from dualplane.health.liveness import LivenessLink, neighbours
from dualplane.health.monitor import Monitor
from dualplane.health.status import Period, RankReport
from dualplane.health.stragglers import awaited_seconds, find_straggler

LENGTHS = (0.5, 0.5, 1, 2, 6, 10, 20)


@contextlib.contextmanager
def monitors(size, stopped):
    """Those of a job's ranks, all in this process. The links of the `stopped` ones are never read."""
    pairs = [(rank, peer) for rank in range(size) for peer in neighbours(rank, size) if peer < rank]
    links = [{} for _ in range(size)]
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        for rank, peer in pairs:
            links[rank][peer] = LivenessLink(stack.enter_context(socket.create_connection(listener.getsockname())))
            links[peer][rank] = LivenessLink(stack.enter_context(listener.accept()[0]))
        running = {rank: Monitor(rank, [""] * size, links[rank]) for rank in range(size) if rank not in stopped}
        for monitor in running.values():
            stack.callback(monitor.close)
        yield running


def test_surveys_at_once_each_reach_every_rank_once_past_stopped_ones():
    asked = []
    with monitors(40, stopped={0, 6, 7}) as running:
        for rank, monitor in running.items():
            monitor.report = lambda with_stack, rank=rank: asked.append(rank) or bytes([rank, with_stack])
        surveys = [(running[caller].survey(flag), flag) for caller in (5, 5, 23) for flag in (False, True)]
        for reports, flag in surveys:
            assert sorted(reports.get(timeout=30) for _ in running) == [bytes([rank, flag]) for rank in running]
        assert {monitor.last_roll_call.number for monitor in running.values()} == {0}
    assert sorted(asked) == sorted([*running] * len(surveys))


def steady(*ranks, only=None):
    """The reports of ranks that spend these shares of their time in calls, and in waits for each peer."""

    def periods(in_calls, waits):
        for index, length in enumerate(LENGTHS):
            busy = length * (only is None or index in only)
            yield Period(length, in_calls * busy, {peer: share * busy for peer, share in waits.items()})

    return {rank: RankReport(rank, None, "", 0, None, None, None, [*periods(*each)]) for rank, each in enumerate(ranks)}


def stalled(*stalls):
    return {rank: RankReport(rank, stall and "recv", "", 0, stall, None, None, []) for rank, stall in enumerate(stalls)}


ONE_SLOW = (0.3, {1: 0.3}), (0.0, {})


@pytest.mark.parametrize(
    ("reports", "straggler", "awaited"),
    [
        pytest.param(steady(*ONE_SLOW), 1, [0, 3], id="slow"),
        pytest.param(steady((0.03, {1: 0.03}), (0.0, {})), 1, [0, 0.3], id="slightly slow"),
        pytest.param(steady((0.01, {1: 0.01}), (0.0, {})), None, [0, 0.1], id="hardly slower"),
        pytest.param(steady(*ONE_SLOW, only=[3]), None, [0, 0.6], id="late once"),
        pytest.param(steady(*ONE_SLOW, only=[5, 6]), None, [0, 0], id="slow long ago"),
        pytest.param(steady(*ONE_SLOW, only=[4, 5, 6]), 1, [0, 1.8], id="late in each long step"),
        pytest.param(steady((0.9, {1: 0.6}), (0.87, {0: 0.2})), None, [2, 6], id="nothing but calls"),
        pytest.param(steady((0.3, {1: 0.3}), (0.3, {2: 0.3}), (0.0, {})), 2, [0, 0, 3], id="behind a leader"),
        pytest.param(stalled((1, 5.0), (2, 4.0), None), 2, [0, 0, 5], id="a chain"),
        pytest.param(stalled((1, 0.1), None), None, [0, 0.1], id="a short wait"),
        pytest.param(stalled((1, 5.0), (0, 5.0)), None, [0, 0], id="a cycle"),
        pytest.param(stalled((1, 5.0)), 1, [0, 5], id="a silent rank"),
    ],
)
def test_who_is_blamed(reports, straggler, awaited):
    assert find_straggler(reports) == straggler
    assert [awaited_seconds(reports)[rank] for rank in range(len(awaited))] == pytest.approx(awaited)
