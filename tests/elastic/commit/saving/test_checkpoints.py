"""Checkpoints: when they are written, and what they survive."""

import ctypes
import errno
import json
import os
import shutil
import signal
import threading
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import dualplane as dp
from dualplane.codec import pool
from dualplane.elastic.commit.memory import host_memory
from dualplane.elastic.commit.saving import saver
from dualplane.elastic.disk import publishing, tensorfile
from dualplane.elastic.storage.thread import DiskThread
from dualplane.system.jobs import Job
from tests.elastic.support import (
    advance,
    assert_same,
    before_each_line,
    count_to,
    counter,
    die,
    listing,
    logged,
    memory_of,
    names,
    net,
    resumed,
    run_alone,
)


def flip(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def tensor_file(folder):
    return next(folder.glob("state-*.safetensors"))


@pytest.mark.parametrize("hosts", ["a", "aa", "aab"])
def test_every_keep_and_the_last_commit(cluster, tmp_path, hosts):
    cluster.run(count_to, hosts, 9, tmp_path, {"every": 2})
    assert listing(tmp_path) == names(6, 8, 9)
    saved = dp.load_checkpoint(tmp_path)
    assert saved.keys() == {"n", "a", "b", "own"} and saved["own"] == [(rank, 9) for rank in range(len(hosts))]
    assert dp.load_checkpoint(tmp_path / names(6)[0])["a"].eq(6).all()
    cluster.lose()
    results = cluster.run(count_to, hosts, 9, tmp_path)
    assert resumed(results) == [("disk", 9)] * len(hosts) and results[-1]["own"] == (len(hosts) - 1, 9)


def test_every_as_a_timedelta(tmp_path):
    with dp.CommContext() as ctx:
        state = counter(ctx, tmp_path, every=timedelta(hours=1), keep=None)
        for number in range(1, 6):
            state.commit()
            if number == 2:
                state._runtime.saver._schedule._last_time -= 3600
    assert listing(tmp_path) == names(3, 5)


def _save_named(ctx, path):
    state = counter(ctx, path, every=1, keep=1)
    state.sync()
    for number in range(1, 5):
        advance(ctx, state)
        saved = state.save("best" if number < 3 else None)
        assert dp.load_checkpoint(saved)["n"] == state.commits == number
    for name in ("", ".x", "a/b", "commit-00000007", 5, "x" * 256):
        with pytest.raises(ValueError, match="cannot name a checkpoint"):
            state.save(name)
    return saved


def test_a_named_checkpoint_is_replaced_and_never_pruned(cluster, tmp_path):
    assert cluster.run(_save_named, "ab", tmp_path) == [tmp_path / names(4)[0]] * 2
    assert listing(tmp_path) == ["best", *names(4)] and len(listing(tmp_path / "best")) == 2
    assert dp.load_checkpoint(tmp_path / "best")["n"] == 2
    shutil.rmtree(tmp_path / names(4)[0])
    assert dp.load_checkpoint(tmp_path)["n"] == 2


def _die_in_save(ctx, path):
    state = counter(ctx, path)
    state.sync()
    advance(ctx, state)
    publishing.Draft.publish = lambda *_: die()
    state.save("best")


def test_a_save_cut_short_is_finished_by_the_next_sync(cluster, tmp_path):
    cluster.attempt(_die_in_save, "a", tmp_path)
    assert not (tmp_path / "best" / "manifest.json").exists()
    cluster.run(count_to, "a", 3, tmp_path)
    assert dp.load_checkpoint(tmp_path / "best")["n"] == 1
    assert listing(tmp_path) == ["best", *names(3)]


def test_tensors_are_plain_safetensors(ctx, tmp_path):
    model = net()
    path = dp.State(ctx, {"model": model}, checkpoints=dp.Checkpoints(tmp_path)).save()
    stored = load_file(tensor_file(path))
    assert_same({key: stored[f"model.{key}"] for key in model.state_dict()}, dict(model.state_dict()))


def _own_directories(ctx, last, root, hosts):
    return count_to(ctx, last, root / hosts[ctx.rank], {"every": 2})


def test_hosts_with_their_own_directories(cluster, tmp_path):
    cluster.run(_own_directories, "aab", 3, tmp_path, "aab")
    for host in "ab":
        assert listing(tmp_path / host) == names(2, 3)
        assert dp.load_checkpoint(tmp_path / host)["own"] == [(0, 3), (1, 3), (2, 3)]
    cluster.lose()
    flip(tensor_file(tmp_path / "a" / names(3)[0]))
    assert resumed(cluster.run(_own_directories, "cab", 3, tmp_path, "cab")) == [("peer", 3), ("peer", 3), ("disk", 3)]


def test_ranks_of_one_host_with_their_own_directories(cluster, tmp_path):
    cluster.run(_own_directories, "aaa", 3, tmp_path, "xyy")
    assert listing(tmp_path / "x") == listing(tmp_path / "y") == names(2, 3)
    assert resumed(cluster.run(_own_directories, "aaa", 3, tmp_path, "xyy")) == [("memory", 3)] * 3


def test_two_states_cannot_share_a_directory(ctx, tmp_path):
    first = counter(ctx, tmp_path)
    first.sync()
    with pytest.raises(ValueError, match="a directory of its own"):
        dp.State(ctx, {"other": 1}, checkpoints=dp.Checkpoints(tmp_path)).commit()


def _commit_during_a_flush(ctx, path):
    """The program takes SIGTERM as a hint, and commits on, over the slot that is being written."""
    state = counter(ctx, path)
    advance(ctx, state)
    state.commit()
    started, resume, write = threading.Event(), threading.Event(), tensorfile.write
    tensorfile.write = lambda *args: (started.set(), resume.wait(), write(*args))[-1]
    signal.signal(signal.SIGTERM, lambda *_: None)
    die(signal.SIGTERM)
    started.wait()
    for _ in range(2):
        advance(ctx, state)
        state.commit()
    resume.set()


def test_a_flush_never_writes_a_torn_commit(cluster, tmp_path):
    cluster.run(_commit_during_a_flush, "a", tmp_path)
    assert listing(tmp_path) == names(3)


def _slow_disk(ctx, path, backlog):
    gate, write = threading.Event(), tensorfile.write
    tensorfile.write = lambda *args: (gate.wait(), write(*args))[1]
    saver.BACKLOG_COUNT = backlog
    state = counter(ctx, path, every=1, keep=None)
    for _ in range(6):
        advance(ctx, state)
        state.commit()
    gate.set()


@pytest.mark.parametrize(("backlog", "written"), [(64, [1, 2, 3, 4, 5, 6]), (2, [1, 2, 6])])
def test_a_stuck_disk_holds_no_commit_up_and_each_write_is_its_own_commit(cluster, tmp_path, backlog, written):
    cluster.run(_slow_disk, "aa", tmp_path, backlog)
    assert listing(tmp_path) == names(*written)
    assert [dp.load_checkpoint(tmp_path / name)["a"].unique().item() for name in names(*written)] == written


def _stopped(ctx, path, how):
    if how == "handler":
        signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
    state = counter(ctx, path)
    state.sync()
    for _ in range(3):
        advance(ctx, state)
        state.commit()
    advance(ctx, state)
    if how == "stuck":
        threading.Timer(0.1, die, [signal.SIGTERM]).start()
        mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
        libc.pthread_mutex_lock(mutex)
        libc.pthread_mutex_lock(mutex)  # For ever, and deaf to signals, as gloo is.
    if ctx.rank == 0:
        if how == "raise":
            raise KeyError
        die(signal.SIGKILL if how == "kill" else signal.SIGTERM)
    ctx.barrier()


@pytest.mark.parametrize(
    ("how", "hosts", "exitcode"),
    [
        ("term", "a", -15),
        ("term", "ab", -15),
        ("handler", "a", 7),
        ("stuck", "a", -15),
        ("kill", "aa", -9),
        ("raise", "a", None),
    ],
)
def test_the_last_commit_is_flushed_when_the_job_is_stopped(cluster, tmp_path, how, hosts, exitcode):
    outcome = cluster.attempt(_stopped, hosts, tmp_path, how)[0]
    assert isinstance(outcome.error, KeyError) if how == "raise" else outcome.exitcode == exitcode
    assert dp.load_checkpoint(tmp_path)["a"].eq(3).all()


def test_closing_gives_sigterm_back(tmp_path):
    before, threads = signal.getsignal(signal.SIGTERM), threading.active_count()
    run_alone(2, tmp_path, every=1)
    assert (signal.getsignal(signal.SIGTERM), signal.set_wakeup_fd(-1)) == (before, -1)
    assert threading.active_count() <= threads


def test_the_directory_is_loadable_at_every_line_of_writing_and_pruning(ctx, tmp_path, monkeypatch):
    """What a kill would leave is whatever is in the directory at that moment."""

    def at_once(_, work):
        job = Job(work)
        job.run()
        return job

    state = counter(ctx, tmp_path, every=1, keep=1)
    advance(ctx, state)
    state.save("best")
    seen, last = [], []

    def look():
        files = [(path, path.stat().st_size) for path in sorted(tmp_path.rglob("*"))]
        if files != last:
            last[:] = files
            seen.append([dp.load_checkpoint(path)["a"].unique().item() for path in (tmp_path, tmp_path / "best")])

    monkeypatch.setattr(DiskThread, "submit", at_once)
    advance(ctx, state)
    with logged() as warnings, before_each_line(("disk/publishing.py", "storage/files.py"), look):
        state.save("best")
    assert len(seen) > 15 and seen == sorted(seen) and (seen[0], seen[-1]) == ([1, 1], [2, 2])
    assert not warnings


def _die_writing(ctx, path):
    state = counter(ctx, path)
    advance(ctx, state)
    state.save()
    advance(ctx, state)
    tensorfile.raw_bytes = lambda _: die()
    state.save()


def test_a_kill_while_a_checkpoint_is_written_leaves_the_previous_one(cluster, tmp_path):
    assert cluster.attempt(_die_writing, "a", tmp_path)[0].exitcode == -signal.SIGKILL
    assert dp.load_checkpoint(tmp_path)["n"] == 1
    cluster.lose()
    assert run_alone(3, tmp_path)["commits"] == 1
    assert listing(tmp_path) == names(1, 3)


DAMAGE = {
    "flipped tensor": lambda folder: flip(tensor_file(folder)),
    "flipped header": lambda folder: flip(tensor_file(folder), 20),
    "cut tensors": lambda folder: os.truncate(tensor_file(folder), 100),
    "no tensors": lambda folder: tensor_file(folder).unlink(),
    "flipped manifest": lambda folder: flip(folder / "manifest.json", 400),
    "empty manifest": lambda folder: os.truncate(folder / "manifest.json", 0),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_but_never_to_a_fresh_start(tmp_path, damage):
    run_alone(2, tmp_path, every=1)
    DAMAGE[damage](tmp_path / names(2)[0])
    result = run_alone(1, tmp_path)
    assert result["commits"] == 1 and names(2)[0] in result["log"][0]
    with logged() as messages:
        assert dp.load_checkpoint(tmp_path)["n"] == 1
    assert names(2)[0] in messages[0]
    DAMAGE[damage](tmp_path / names(1)[0])
    for read in (lambda: run_alone(1, tmp_path), lambda: dp.load_checkpoint(tmp_path)):
        with pytest.raises(dp.StateError, match=f"{names(2)[0]}.*{names(1)[0]}"):
            read()


def test_training_overtakes_damaged_checkpoints(tmp_path):
    run_alone(6, tmp_path, every=2)
    for name in names(4, 6):
        flip(tensor_file(tmp_path / name))
    run_alone(5, tmp_path, keep=2)
    assert listing(tmp_path) == names(2, 4, 5, 6)  # The damaged ones do not count as kept.
    assert run_alone(6, tmp_path, keep=2)["commits"] == 5
    assert listing(tmp_path) == names(5, 6)
    assert dp.load_checkpoint(tmp_path)["n"] == 6


def test_a_newer_format_is_an_error_not_a_step_back(tmp_path):
    run_alone(2, tmp_path, every=1)
    manifest = tmp_path / names(2)[0] / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 3}))
    for read in (lambda: run_alone(2, tmp_path), lambda: dp.load_checkpoint(tmp_path)):
        with pytest.raises(dp.StateError, match=r"version 3.*Upgrade dualplane"):
            read()


def test_pruning_deletes_only_what_dualplane_wrote(tmp_path):
    run_alone(1, tmp_path)
    theirs = ["notes.txt", "commit-00000000/manifest.json", "commit-00000001/plot.png", ".draft-mine/x", "commit-2"]
    for name in theirs:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    run_alone(5, tmp_path, every=1, keep=1)
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert {name for name in files if not name.startswith(names(5)[0])} == {*theirs, "DUALPLANE_RUN.json"}


def _failing_disk(ctx, path, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    state = counter(ctx, path, every=2, keep=1)
    advance(ctx, state)
    state.save()
    if number == errno.ENOSPC:
        os.fsync = refuse
    else:
        Path.mkdir = lambda *_, **__: refuse()
    advance(ctx, state)
    state.commit()
    state._runtime.saver._latest.result()
    advance(ctx, state)
    with pytest.raises(dp.StateError, match=f"commit 2 could not be written.*{os.strerror(number)}"):
        state.commit()
    with pytest.raises(dp.StateError, match="commit 4 could not be written"):
        state.save()
    state.rollback()
    assert (state.n, state.commits, listing(path)) == (3, 4, names(1))
    ctx.barrier()
    if ctx.rank == 0:
        with pytest.raises(dp.StateError, match="commit 4 could not be written"):
            ctx.close()


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_raises_on_every_rank_and_loses_nothing(cluster, tmp_path, number):
    cluster.run(_failing_disk, "aa", tmp_path, number)
    assert dp.load_checkpoint(tmp_path)["n"] == 1


def test_nothing_is_pruned_for_a_checkpoint_that_could_not_be_read(tmp_path):
    """safetensors refuses a header of over 100 MB."""
    with pytest.raises(dp.StateError), dp.CommContext(device="cpu") as ctx, pytest.MonkeyPatch.context() as patch:
        state = counter(ctx, tmp_path, keep=1)
        state.save()
        folder = memory_of(state).folder
        patch.setattr(tensorfile, "dotted", lambda owner, _: owner.ljust(51_000_000, "x"))
        with pytest.raises(dp.StateError, match="could not be read again"):
            state.save()
        assert listing(tmp_path) == names(1)
        ctx.close()
    host_memory.free(folder)


def _replay(ctx, path, count):
    rows = [(np.full(3, n, np.float32), np.array(n), torch.tensor([n % 2 == 0])) for n in range(count)]
    state = dp.State(ctx, {"rows": rows}, checkpoints=dp.Checkpoints(path, keep=1))
    if state.sync().source == "fresh":
        return state.save()
    return [(a.tolist(), int(b), c.tolist()) for a, b, c in state.rows[-2:]], len(state.rows)


def test_very_many_small_arrays_are_stored_as_one(cluster, tmp_path):
    [folder] = cluster.run(_replay, "a", tmp_path, 5000)
    assert len(load_file(tensor_file(folder))) == pool.FEW_TENSORS + 1
    assert json.loads((folder / "manifest.json").read_text())["version"] == 2
    expected = [([4998] * 3, 4998, [True]), ([4999] * 3, 4999, [False])], 5000
    assert cluster.run(_replay, "bb", tmp_path, 0) == [expected] * 2


def test_paths_that_hold_no_checkpoint(ctx, tmp_path):
    (tmp_path / "file").touch()
    for path, why in (
        (tmp_path, "holds no checkpoint"),
        (tmp_path / "x", "does not exist"),
        (tmp_path / "file", "is a file"),
    ):
        with pytest.raises(dp.StateError, match=why):
            dp.load_checkpoint(path)
    with pytest.raises(dp.StateError, match="Not a directory"):
        counter(ctx, tmp_path / "file").sync()


class Opaque:
    def __init__(self):
        self.weight = torch.ones(2)


def test_pickled_items_need_leave_to_be_read(tmp_path):
    with dp.CommContext(allow_pickle=True) as ctx:
        state = dp.State(ctx, {"thing": None}, checkpoints=dp.Checkpoints(tmp_path))
        state.thing = Opaque()
        state.save()
    with pytest.raises(dp.StateError, match=r"item 'thing'.*allow_pickle"):
        dp.load_checkpoint(tmp_path)
    assert dp.load_checkpoint(tmp_path, allow_pickle=True)["thing"].weight.tolist() == [1, 1]
