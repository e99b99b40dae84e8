"""The rules by which one round follows another."""

import pytest

from dualplane.launch.agent.roster import STRIKES, FailureReport, HostEntry, HostRoster


def make(hosts, least=1, most=3, max_restarts=1):
    """A roster whose first round runs, and has a State."""
    roster = HostRoster(id="job", least=least, most=most, max_restarts=max_restarts, silence=5)
    for host in hosts:
        arrive(roster, host)
    roster.advance(is_last_call_over=True)
    roster.note_state(0)
    return roster


def arrive(roster, host, address=None):
    roster.enter(host, HostEntry(address=address or host, workers=2, port=1, is_available=True))


def regroup(roster):
    """Every host stops its workers. Returns the hosts that then train."""
    for entry in roster.members.values():
        entry.is_available = True
    roster.advance(is_last_call_over=False)
    return "".join(roster.round.members) if roster.phase == "running" else None


def fail(roster, *reports):
    for kind, blamed in reports:
        roster.report(roster.round.number, FailureReport(kind=kind, blamed=blamed, summary=f"{blamed} {kind}"))
    return regroup(roster)


def test_the_first_round_waits_for_the_most_hosts_or_the_last_call():
    roster = HostRoster(id="job", least=1, most=2, max_restarts=0, silence=5)
    arrive(roster, "a")
    assert regroup(roster) is None
    arrive(roster, "b")
    arrive(roster, "c")
    assert regroup(roster) == "ab" and roster.round.ranks_of("b") == range(2, 4)
    assert roster.waiting == ["c"] and roster.planned_resize() is None


def test_no_round_begins_while_a_host_of_the_last_may_still_train():
    roster = make("ab", most=2)
    arrive(roster, "c")
    roster.end_round(0, "")
    roster.hosts["a"].is_available = True
    roster.advance(is_last_call_over=True)
    assert roster.phase == "gathering"
    roster.strike_off("b", "has been silent")
    assert regroup(roster) == "ac" and roster.restarts == 0 and roster.round.cause == "b has been silent"


def test_no_round_begins_until_a_host_that_has_handed_over_has_stopped_its_workers():
    roster = make("ab")
    roster.state_round = None
    roster.hosts["a"].is_leaving = True
    roster.advance(is_last_call_over=True)
    roster.hosts["b"].is_available = True
    roster.advance(is_last_call_over=True)
    assert roster.phase == "gathering" and roster.can_go_on()
    assert regroup(roster) == "b" and list(roster.hosts) == ["b"]


def test_the_last_hosts_leave_only_after_one_has_brought_the_commit_to_a_newcomer():
    roster = make("ab", most=2)
    roster.hosts["a"].is_leaving = roster.hosts["b"].is_leaving = True
    assert not roster.can_go_on() and not roster.can_hand_over() and roster.planned_resize() is None
    arrive(roster, "c")
    roster.resize(0, roster.planned_resize())
    assert regroup(roster) == "ac" and roster.round.cause == "b left, c joined"
    assert roster.planned_resize() == ["a"]


def test_failures_use_up_restarts_unless_a_lost_host_explains_them():
    roster = make("abc")
    roster.report(0, FailureReport(kind="exited", blamed="a", summary=""))
    roster.strike_off("c", "has lost its agent")
    assert regroup(roster) == "ab" and (roster.restarts, roster.hosts["a"].strikes) == (0, 0)
    assert fail(roster, ("exited", "a"), ("killed", "b")) == "ab"
    assert (roster.restarts, roster.hosts["a"].strikes, roster.hosts["b"].strikes) == (1, 0, 1)
    assert fail(roster, ("exited", "a")) is None and roster.phase == "failed" and "a exited" in roster.cause


def test_the_failure_that_is_dated_first_is_the_cause_and_gives_the_exit_code():
    roster = make("ab", max_restarts=0)
    roster.report(0, FailureReport(kind="exited", blamed="a", summary="", time=3))
    roster.report(0, FailureReport(kind="exited", blamed="b", summary="", time=1, exit_code=7))
    assert regroup(roster) is None and (roster.exit_code, roster.hosts["a"].strikes) == (7, 0)


@pytest.mark.parametrize(("blamed", "rest"), [("aab", "bc"), ("ac", "ab")])
def test_of_hosts_that_cannot_reach_each_other_the_most_blamed_stays_out(blamed, rest):
    roster = make("abc")
    assert fail(roster, *(("unreachable", host) for host in blamed)) == rest and roster.restarts == 0


def test_the_cool_down_grows_and_outlasts_an_agent():
    roster = make("a")
    seconds = []
    for life in range(STRIKES + 3):
        arrive(roster, f"b{life}", "b")
        entry = roster.hosts[f"b{life}"]
        seconds.append(entry.cool_down_seconds if entry.is_cooling_down else 0)
        assert (roster.planned_resize() is None) == entry.is_cooling_down
        roster.strike_off(f"b{life}", "has been silent")
    assert seconds == [0, 0, 0, 10, 20, 40]


def test_a_host_that_the_job_needs_is_never_kept_out():
    roster = make("ab", least=2)
    assert not any(roster.strike("b") for _ in range(STRIKES))
    arrive(roster, "c")
    assert roster.strike("b") and regroup(roster) == "ac"
    roster.strike_off("c", "has been silent")
    assert regroup(roster) == "ab"


def test_the_only_host_with_the_commit_is_not_kept_out_for_a_newcomer():
    roster = make("a")
    arrive(roster, "b")
    roster.resize(0, [])
    assert regroup(roster) == "ab" and not any(roster.strike("a") for _ in range(STRIKES))
    roster.note_state(1)
    assert roster.strike("a")


def test_a_host_that_is_done_may_go_but_the_job_is_not_finished_by_the_loss_of_one_that_is_not():
    roster = make("abc")
    roster.hosts["a"].is_done = roster.hosts["b"].is_done = True
    roster.leave("a")
    roster.strike_off("a", "has been silent")
    assert roster.is_running(0)
    roster.strike_off("c", "has been silent")
    roster.strike_off("a", "has been silent")
    assert regroup(roster) == "b" and not roster.hosts["b"].is_done


def test_the_job_is_finished_once_every_host_is_done_and_takes_no_newcomer_meanwhile():
    roster = make("ab")
    roster.hosts["a"].is_done = True
    arrive(roster, "c")
    assert roster.planned_resize() is None
    roster.hosts["b"].is_done = True
    roster.advance(is_last_call_over=False)
    assert roster.phase == "finished"
