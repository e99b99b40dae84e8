"""Which commit each of a job's States resumes from."""

import shutil

import pytest

import dualplane as dp
from tests.elastic.support import advance, counter, die, logged


def _sweep(ctx, path, hosts, fatal):
    """Each trial's first look at its State. Hosts have their own directories."""
    seen, sweep = [], dp.State(ctx, {"trial": 0})
    sweep.sync()
    while sweep.trial < 3:
        checkpoints = dp.Checkpoints(path / hosts[ctx.rank] / str(sweep.trial))
        state = dp.State(ctx, {"step": 0, "rate": sweep.trial}, checkpoints=checkpoints)
        source = state.sync().source
        seen.append((state.rate, state.step, source))
        while state.step < 3:
            state.step += 1
            state.commit()
            if (sweep.trial, state.step) == fatal:
                ctx.barrier()
                die()
        sweep.trial += 1
        sweep.commit()
    return seen


@pytest.mark.parametrize("hosts", ["a", "aa", "aab"])
def test_a_restart_may_skip_finished_states_that_have_their_own_directories(cluster, tmp_path, hosts):
    cluster.attempt(_sweep, hosts, tmp_path, hosts, (1, 1))
    assert cluster.run(_sweep, hosts, tmp_path, hosts, None) == [[(1, 1, "memory"), (2, 0, "fresh")]] * len(hosts)


def _three_alike(ctx):
    with logged() as messages:
        states = [dp.State(ctx, {"n": 0}) for _ in range(3)]
        found = [(state.sync(), state.n)[1] for state in states]
    for n, state in enumerate(states, 1):
        state.n = n
        state.commit()
    return found, sum("only their order tells them apart" in message for message in messages)


def test_states_without_checkpoints_go_by_their_order_and_say_so_once(cluster):
    assert cluster.run(_three_alike, "aa") == [([0, 0, 0], 1), ([0, 0, 0], 0)]
    assert cluster.run(_three_alike, "aa") == [([1, 2, 3], 1), ([1, 2, 3], 0)]


def _make_again(ctx, path):
    earlier = counter(ctx, path)
    advance(ctx, earlier)
    earlier.commit()
    later = counter(ctx, path)
    assert (later.sync().commits, later.n) == (1, 1)
    with pytest.raises(ValueError, match="give each a directory of its own"):
        earlier.commit()
    advance(ctx, later)
    later.commit()


@pytest.mark.parametrize("hosts", ["a", "aab"])
def test_a_state_that_is_made_again_takes_the_directory_over(cluster, tmp_path, hosts):
    cluster.run(_make_again, hosts, tmp_path)
    assert dp.load_checkpoint(tmp_path)["n"] == 2


def test_deleting_the_checkpoints_starts_the_next_state_afresh(ctx, tmp_path):
    for _ in range(2):
        state = counter(ctx, tmp_path / "run")
        assert state.sync().source == "fresh"
        state.save()
        shutil.rmtree(tmp_path / "run")
