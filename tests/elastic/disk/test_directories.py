"""What a directory holds decides how a run starts, and one live job owns it."""

import contextlib
import errno
import json
import os
import shutil
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dualplane as dp
from dualplane.cli import main
from dualplane.elastic.disk import lease, tensorfile
from dualplane.elastic.disk.directory import RUN_FILE
from dualplane.elastic.disk.lease import Lease
from dualplane.system import lifetime
from dualplane.system.agent_board import FOLDER_VARIABLE, ROUND_VARIABLE, AgentBoard
from dualplane.testing import _processes
from tests.elastic.support import advance, commit_to, count_to, counter, listing, names, refusing, run_alone
from tests.support.failures import until


def save_best(path, last):
    """A run of which only `best` is left."""
    with dp.CommContext(device="cpu") as ctx:
        state = counter(ctx, path)
        state.sync()
        while state.n < last:
            advance(ctx, state)
            state.save("best")
    shutil.rmtree(path / names(last)[0])
    return path / "best"


def test_a_named_checkpoint_is_resumed_if_it_is_the_newest(tmp_path):
    run_alone(2, tmp_path)
    save_best(tmp_path, 4)
    assert dp.load_checkpoint(tmp_path)["n"] == run_alone(6, tmp_path)["commits"] == 4
    assert dp.load_checkpoint(tmp_path / "best")["n"] == 4
    assert dp.load_checkpoint(tmp_path)["n"] == run_alone(0, tmp_path)["commits"] == 6


def test_another_runs_checkpoint_counts_only_where_there_is_nothing_else(tmp_path):
    other = save_best(tmp_path / "other", 9)
    shutil.copytree(other, tmp_path / "new" / "best")
    assert run_alone(0, tmp_path / "new")["commits"] == 9
    run_alone(2, tmp_path / "old")
    shutil.copytree(other, tmp_path / "old" / "teacher")
    assert run_alone(0, tmp_path / "old")["commits"] == 2


def test_a_copy_without_the_run_id_resumes_from_its_newest(tmp_path):
    run_alone(2, tmp_path)
    save_best(tmp_path, 4)
    (tmp_path / RUN_FILE).unlink()
    assert run_alone(0, tmp_path)["commits"] == 4


def _half_copied(path, leave):
    run_alone(2, path)
    folder = path / names(2)[0]
    for file in list(folder.iterdir()):
        file.rename(folder / f".{file.name}.Xy12Zq") if leave and file.suffix != ".json" else file.unlink()


def _one_level_down(path):
    run_alone(2, path.with_name("made"))
    shutil.copytree(path.with_name("made"), path / "run")


def _torch_save(path, name, **options):
    (path / name).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"step": 3}, path / name, **options)


TRACES = {
    "an empty folder of rsync's": (lambda path: _half_copied(path, False), "not whole"),
    "a file that rsync is at": (lambda path: _half_copied(path, True), "not whole"),
    "a run one level down": (_one_level_down, "Give Checkpoints that directory"),
    "torch.save": (lambda path: _torch_save(path, "last.pt"), r"last\.pt is saved work"),
    "torch.save with no suffix": (lambda path: _torch_save(path, "latest"), "latest is saved work"),
    "the old torch.save": (lambda path: _torch_save(path, "x.bin", _use_new_zipfile_serialization=False), "x.bin"),
    "Lightning": (lambda path: _torch_save(path, "logs/version_0/checkpoints/epoch=1.ckpt"), "epoch=1.ckpt"),
    "DCP": (lambda path: dcp.save({"w": torch.ones(2)}, checkpoint_id=path / "step-9", no_dist=True), "step-9"),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("trace", TRACES)
def test_a_trace_of_saved_work_is_never_a_fresh_start(tmp_path, trace):
    make, message = TRACES[trace]
    make(tmp_path / "run")
    before = sorted(tmp_path.rglob("*"))
    for call in ("sync", "commit"):
        with dp.CommContext(device="cpu") as ctx, pytest.raises(dp.StateError, match=message):
            getattr(counter(ctx, tmp_path / "run"), call)()
    assert sorted(tmp_path.rglob("*")) == before


def test_a_checkpoint_is_not_a_directory(tmp_path):
    best = save_best(tmp_path, 1)
    with pytest.raises(dp.StateError, match=f"one checkpoint.*give Checkpoints {tmp_path}"):
        run_alone(2, best)
    assert len(os.listdir(best)) == 2


def test_logs_and_what_is_added_to_a_run_are_no_trace(tmp_path):
    for name in ("train.log", "config.yaml", "tokens.bin", "events.out.tfevents.1"):
        (tmp_path / name).write_text("PK")
    assert run_alone(0, tmp_path)["source"] == "fresh"
    _torch_save(tmp_path, "samples.pt")
    assert run_alone(0, tmp_path)["source"] == "fresh"


def test_states_may_nest_their_directories(ctx, tmp_path):
    inner, outer = counter(ctx, tmp_path / "inner"), counter(ctx, tmp_path)
    inner.save()
    assert outer.sync().source == "fresh"


def test_a_link_to_another_runs_checkpoint_is_replaced_and_not_followed(tmp_path):
    other = save_best(tmp_path / "other", 1)
    run_alone(2, tmp_path / "run")
    (tmp_path / "run" / "best").symlink_to(other)
    assert dp.load_checkpoint(save_best(tmp_path / "run", 3))["n"] == 3
    assert dp.load_checkpoint(other)["n"] == 1 and listing(tmp_path / "run") == ["best", *names(2)]


def test_a_link_stays_until_its_replacement_is_whole(ctx, tmp_path, monkeypatch):
    state = commit_to(ctx, tmp_path, 1)
    (tmp_path / "best").symlink_to(state.save())
    with monkeypatch.context() as patch, pytest.raises(dp.StateError, match="No space"):
        patch.setattr(tensorfile, "raw_bytes", refusing(errno.ENOSPC))
        state.save("best")
    assert dp.load_checkpoint(tmp_path / "best")["n"] == 1 and listing(tmp_path) == ["best", *names(2)]


@pytest.mark.parametrize("name", ["best", None])
@pytest.mark.parametrize("reader", ["load_checkpoint", "start_from", "inspect"])
def test_a_reader_follows_a_live_job_that_replaces_or_prunes_its_checkpoint(tmp_path, monkeypatch, reader, name):
    def read(*args):
        if not (tmp_path / "new").exists():
            return real_read(*args)
        (tmp_path / "run").rename(tmp_path / "old")
        (tmp_path / "new").rename(tmp_path / "run")
        return real_read(*args)

    for folder, last in (("run", 1), ("new", 2)):
        save_best(tmp_path / folder, last) if name else run_alone(last, tmp_path / folder)
    real_read = tensorfile.read
    monkeypatch.setattr(tensorfile, "read", read)
    path = tmp_path / "run" / (name or "")
    if reader == "load_checkpoint":
        assert dp.load_checkpoint(path, items=["n"]) == {"n": 2}
    elif reader == "start_from":
        with dp.CommContext(device="cpu") as ctx:
            assert counter(ctx).sync(start_from=path).commits == 2
    else:
        assert main(["inspect", str(path)]) == 0


def _dangling(ctx, path):
    state = counter(ctx, path / "link")
    state.sync()
    advance(ctx, state)
    with pytest.raises(dp.StateError, match=f"cannot be written to {path}/link"):
        state.commit()
    (path / "mount").mkdir(exist_ok=True)
    ctx.barrier()
    state.commit()


def test_a_dangling_directory_raises_at_the_first_commit_and_can_be_mended(cluster, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "mount")
    cluster.run(_dangling, "aab", tmp_path)
    assert listing(tmp_path / "mount") == names(1)


def _start_from(ctx, path, source, last):
    state = counter(ctx, path)
    report = state.sync(start_from=source)
    found = report.source, report.commits, state.n
    advance(ctx, state)
    state.rollback()
    assert state.n == found[2] and state.a.eq(state.n).all()
    while state.n < last:
        advance(ctx, state)
        state.commit()
    return found


@pytest.mark.parametrize("hosts", ["a", "aab"])
def test_start_from_is_for_a_run_that_has_nothing_of_its_own(cluster, tmp_path, hosts):
    best = save_best(tmp_path / "base", 4)
    before = sorted((tmp_path / "base").rglob("*"))
    assert cluster.run(_start_from, hosts, tmp_path / "run", best, 6) == [("disk", 4, 4)] * len(hosts)
    assert listing(tmp_path / "run") == names(6) and sorted((tmp_path / "base").rglob("*")) == before
    cluster.lose()
    assert cluster.run(_start_from, hosts, tmp_path / "run", tmp_path / "gone", 6) == [("disk", 6, 6)] * len(hosts)
    assert cluster.run(_start_from, hosts, None, tmp_path / "run", 6) == [("disk", 6, 6)] * len(hosts)


def test_a_bad_start_from_is_an_error_and_the_state_stays_usable(ctx, tmp_path):
    state = counter(ctx, tmp_path / "run")
    (tmp_path / "file.pt").touch()
    for source in (tmp_path / "missing", tmp_path / "file.pt", tmp_path):
        with pytest.raises(dp.StateError, match="start_from"):
            state.sync(start_from=source)
    with pytest.raises(ValueError, match="start_from must be"):
        state.sync(start_from="")
    assert state.sync().source == "fresh"


class Opaque:
    pass


def test_loading_some_items_needs_nothing_of_the_others(tmp_path):
    with dp.CommContext(allow_pickle=True) as ctx:
        items = {"thing": Opaque(), "model": torch.nn.Linear(2, 2), "own": dp.PerRank(5)}
        dp.State(ctx, items, checkpoints=dp.Checkpoints(tmp_path)).save()
    saved = dp.load_checkpoint(tmp_path, items=["own", "model"])
    assert saved.keys() == {"model", "own"} and saved["own"] == [5]
    assert torch.equal(saved["model"]["weight"], items["model"].weight)
    with pytest.raises(dp.StateError, match=r"no item 'modle'\. It holds model, own, thing"):
        dp.load_checkpoint(tmp_path, items=["modle"])
    with pytest.raises(ValueError, match="a list of names"):
        dp.load_checkpoint(tmp_path, items="model")


def _count_verifications(ctx, path):
    verified, verify = [], tensorfile.verify
    tensorfile.verify = lambda *args: (verified.append(args), verify(*args))
    return count_to(ctx, 0, path)["source"], len(verified)


def test_a_checkpoint_is_verified_once_a_host(cluster, tmp_path):
    run_alone(2, tmp_path)
    assert cluster.run(_count_verifications, "aaab", tmp_path) == [("disk", count) for count in (1, 0, 0, 1)]


@pytest.fixture
def quick_leases(monkeypatch):
    _hurry(monkeypatch.setattr)


def _hurry(assign=setattr):
    for name, seconds in (("RENEWAL_SECONDS", 0.05), ("EXPIRY_SECONDS", 1), ("_ENDING_SECONDS", 0.2)):
        assign(lease, name, seconds)


def _hold(ctx, path, machine):
    """Train until there is a file that says how to go on."""
    _hurry()
    lifetime.machine = (lambda: machine) if machine else lifetime.machine
    state = counter(ctx, path / "run")
    state.sync()
    advance(ctx, state)
    state.save()
    (path / "pid.new").write_text(str(os.getpid()))
    (path / "pid.new").rename(path / "pid")
    until((path / "go").exists, 60)
    advance(ctx, state)
    state.save("best")


@pytest.fixture
def holder(cluster, tmp_path, quick_leases):
    """Starts a job that holds tmp_path/run. Gives its pid, and a call that lets it go on and returns its outcome."""
    outcomes, threads = [], []

    def finish():
        (tmp_path / "go").touch()
        threads[0].join()
        return outcomes[0]

    def start(machine):
        threads.append(threading.Thread(target=lambda: outcomes.extend(cluster.attempt(_hold, "a", tmp_path, machine))))
        threads[0].start()
        until((tmp_path / "pid").exists, 60)
        return int((tmp_path / "pid").read_text()), finish

    yield start
    finish()


@pytest.mark.parametrize(("machine", "is_stopped"), [(None, False), (None, True), ("elsewhere", False)])
def test_a_second_live_job_is_refused(holder, tmp_path, machine, is_stopped):
    pid, finish = holder(machine)
    os.kill(pid, signal.SIGSTOP if is_stopped else 0)
    try:
        with pytest.raises(dp.StateError, match=f"held by a live job: pid {pid} on {os.uname().nodename}"):
            run_alone(5, tmp_path / "run")
    finally:
        os.kill(pid, signal.SIGCONT)
    assert finish().error is None
    assert run_alone(0, tmp_path / "run")["commits"] == 2


@pytest.mark.parametrize(("job", "number", "is_taken"), [("a", 4, True), ("a", 3, False), ("b", 4, False)])
def test_a_later_round_of_a_job_need_not_wait_for_the_lease(tmp_path, monkeypatch, job, number, is_taken):
    def lease_on(machine, job, number):
        monkeypatch.setattr(lifetime, "machine", lambda: machine)
        monkeypatch.setenv(ROUND_VARIABLE, str(number))
        AgentBoard(tmp_path).name_job(job)
        return Lease(tmp_path / "run", machine)

    (tmp_path / "run").mkdir()
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.01)
    monkeypatch.setattr(lease, "_ENDING_SECONDS", 0)
    with contextlib.ExitStack() as stack:
        stack.callback((first := lease_on("lost", "a", 3)).release)
        first.acquire()
        stack.callback((second := lease_on("survivor", job, number)).release)
        with contextlib.nullcontext() if is_taken else pytest.raises(dp.StateError, match="held by a live job"):
            second.acquire()
        with pytest.raises(dp.StateError, match="taken the directory over") if is_taken else contextlib.nullcontext():
            first.require_no_successor()


@pytest.mark.parametrize("machine", [None, "elsewhere"])
def test_a_crashed_job_does_not_lock_its_successor_out(holder, tmp_path, machine):
    pid, _ = holder(machine)
    os.kill(pid, signal.SIGKILL)
    assert run_alone(3, tmp_path / "run")["commits"] == 1
    assert sorted(os.listdir(tmp_path / "run")) == [RUN_FILE, *names(1, 3)]


def test_a_copy_of_a_live_jobs_directory_is_free(holder, tmp_path):
    holder(None)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert run_alone(0, tmp_path / "copy")["commits"] == 1


def test_a_job_that_was_given_up_for_dead_writes_no_more(holder, tmp_path):
    pid, finish = holder("elsewhere")
    os.kill(pid, signal.SIGSTOP)
    try:
        save_best(tmp_path / "run", 5)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert "taken the directory over" in str(finish().error)
    assert dp.load_checkpoint(tmp_path / "run" / "best")["n"] == 5


def _save_shards_after_a_successor(ctx, path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    rows = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Shard(0)])
    state = dp.State(ctx, {"rows": rows}, checkpoints=dp.Checkpoints(path / "run"))
    state.sync()
    if ctx.rank == 0:
        for claim in (path / "run").glob(".owner-*"):
            claim.unlink()
        shutil.copytree(path / "later" / names(1)[0], path / "run" / names(1)[0])
    ctx.barrier()
    with pytest.raises(dp.StateError, match="taken the directory over"):
        state.save("best")
    found = listing(path / "run")
    with contextlib.suppress(dp.StateError):
        ctx.close()
    return found


def test_nor_do_its_other_ranks_once_the_successor_has_ended(cluster, tmp_path, monkeypatch):
    now = time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now() + 3600)
        run_alone(1, tmp_path / "later")
    assert cluster.run(_save_shards_after_a_successor, "ab", tmp_path, device="cpu") == [names(1)] * 2


def test_of_many_contenders_one_holds_the_lease_at_a_time(tmp_path, quick_leases):
    inside, most = [], []

    def contend():
        for _ in range(3):
            mine = Lease(tmp_path, "", is_rescue=True)
            mine.acquire()
            inside.append(mine)
            time.sleep(0.005)
            most.append(len(inside))
            inside.remove(mine)
            mine.release()

    threads = [threading.Thread(target=contend) for _ in range(6)]
    for call in ("start", "join"):
        for thread in threads:
            getattr(thread, call)()
    assert most == [1] * 18 and not os.listdir(tmp_path)


def _delete_the_directory(ctx, path):
    state = counter(ctx, path)
    state.save()
    if ctx.rank == 0:
        shutil.rmtree(path)
    advance(ctx, state)
    state.commit()


def test_a_live_job_makes_its_deleted_directory_again(cluster, tmp_path):
    cluster.run(_delete_the_directory, "aab", tmp_path / "run")
    assert listing(tmp_path / "run") == names(2) and json.loads((tmp_path / "run" / RUN_FILE).read_text())["id"]


def _exec_after_committing(ctx, path):
    _state = commit_to(ctx, path, 2)
    code = f"from tests.elastic.support import *; sys.exit(run_alone(0, {str(path)!r})['commits'])"
    os.execve(sys.executable, [sys.executable, "-c", code], {"PYTHONPATH": os.pathsep.join(sys.path)})


@pytest.mark.long
def test_a_job_that_restarts_itself_with_exec_is_not_locked_out(cluster, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_processes, "_GRACE_SECONDS", 60)
        assert cluster.attempt(_exec_after_committing, "a", tmp_path)[0].exitcode == 2
