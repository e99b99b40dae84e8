"""Which commit each of a job's States resumes from."""

import contextlib
import os
import shutil
import socket
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from dualplane.context import communicator_of
from dualplane.system import lifetime
from dualplane.testing._processes import run_ranks
from tests.elastic.support import advance, commit_to, count_to, counter, die, listing, logged, names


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


def _killed_in_a_sweep(ctx, path):
    for trial in range(3):
        state = counter(ctx, path / str(trial))
        state.sync()
        for _ in range(trial + 1):
            advance(ctx, state)
            state.commit()
    communicator_of(ctx).closers.clear()
    ctx.barrier()
    die()


def test_a_finished_state_is_written_and_freed_when_the_next_one_starts(cluster, tmp_path):
    cluster.attempt(_killed_in_a_sweep, "aa", tmp_path)
    assert [listing(tmp_path / str(trial)) for trial in range(3)] == [names(1), names(2), []]
    assert len(lifetime.state_folders(cluster.folder("a"))) == 1


def _skip_to_the_end(launch, path):
    """As under torchrun, which frees nothing."""
    del os.environ["DUALPLANE_LAUNCH"]
    lifetime.current_launch = lambda: launch
    with dp.CommContext() as ctx:
        counter(ctx, path / "3").sync()


def test_a_state_that_a_restart_skips_is_written_at_the_end(cluster, tmp_path):
    cluster.attempt(_killed_in_a_sweep, "aa", tmp_path)
    assert [outcome.error for outcome in run_ranks(_skip_to_the_end, 2, cluster.launch("a"), tmp_path)] == [None] * 2
    assert listing(tmp_path / "2") == names(3) and not lifetime.state_folders(cluster.folder("a"))


def _many(ctx, path, count):
    used = []
    for trial in range(count):
        state = counter(ctx, path and path / str(trial), every=1)
        state.sync()
        state.commit()
        mapped = Path("/proc/self/maps").read_text().count("dualplane-commits")
        used.append((len(os.listdir("/proc/self/fd")), threading.active_count(), mapped))
    return [max(column) for column in zip(*used, strict=True)], used[0]


@pytest.mark.parametrize("has_directories", [True, False])
def test_finished_states_keep_no_descriptor_thread_or_mapping(cluster, tmp_path, has_directories):
    for most, first in cluster.run(_many, "aa", tmp_path if has_directories else None, 25):
        assert all(peak <= start + 6 for peak, start in zip(most, first, strict=True))


def _survive(port):
    with contextlib.suppress(dp.PeerLostError), dp.CommContext() as ctx:
        count_to(ctx, 3)
        ctx.barrier()
        die() if ctx.rank == 0 else ctx.barrier()
    store = dist.TCPStore("127.0.0.1", port)
    with dp.CommContext(store=store, rank=int(os.environ["RANK"]) - 1, world_size=2) as ctx:
        return counter(ctx).sync().commits


def test_survivors_go_on_in_a_smaller_context():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    assert [outcome.result for outcome in run_ranks(_survive, 3, store.port)] == [None, 3, 3]


def _trials(rates):
    """One context a trial, each of which fails after 5 steps."""
    starts = []
    for rate in rates:
        with contextlib.suppress(ZeroDivisionError, dp.RemoteError), dp.CommContext(device="cpu") as ctx:
            model = torch.nn.Linear(2, 2)
            state = dp.State(ctx, {"model": model, "optimizer": torch.optim.SGD(model.parameters(), rate), "step": 0})
            try:
                state.sync()
            except dp.StateError as error:
                return [*starts, str(error)]
            starts.append(state.step)
            state.step += 5
            state.commit()
            ctx.barrier()
            ctx.broadcast(1 / 0)
    return starts


def test_a_retry_resumes_and_a_new_trial_does_not():
    for outcome in run_ranks(_trials, 2, [0.1, 0.1, 0.2]):
        *starts, error = outcome.result
        assert starts == [0, 5] and "'optimizer' began with another value" in error and "directory" in error


def _rename_each_trial(ctx, path):
    for trial in range(2):
        assert count_to(ctx, trial + 1, path / "work")["source"] == "fresh"
        ctx.barrier()
        if ctx.rank == 0:
            (path / "work").rename(path / f"done-{trial}")
        ctx.barrier()


def test_a_finished_trials_directory_may_be_renamed(cluster, tmp_path):
    cluster.run(_rename_each_trial, "aab", tmp_path)
    found = {path.name: sorted(os.listdir(path))[1:] for path in tmp_path.iterdir()}
    assert found == {"done-0": names(1), "done-1": names(2)}


def test_a_stage_starts_from_the_last_commit_of_one_that_is_still_open(ctx, tmp_path):
    _first = commit_to(ctx, tmp_path / "first", 4)
    assert counter(ctx, tmp_path / "second").sync(start_from=tmp_path / "first").commits == 4
