"""Whose memory it is, and when it goes."""

import contextlib
import fcntl
import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest

import dualplane as dp
from dualplane.elastic.commit.saving import rescue
from dualplane.system import lifetime
from dualplane.testing._processes import run_ranks
from tests.elastic.support import count_to, counter, resumed

ASK = "from dualplane.system.lifetime import current_launch; print(current_launch())"


def launch_of(*command, **variables):
    env = {name: value for name, value in os.environ.items() if name != "DUALPLANE_LAUNCH"} | variables
    return subprocess.run(
        [*command, sys.executable, "-c", ASK], env=env, capture_output=True, text=True, check=True
    ).stdout


def test_the_agent_names_the_launch_also_behind_a_wrapper():
    worker = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": "0"}
    direct = launch_of(**worker)
    assert direct.startswith(f"{lifetime.launch_name(os.getpid())}-")
    assert launch_of("sh", "-c", '"$@"; true', "sh", **{**worker, "TORCHELASTIC_RESTART_COUNT": "1"}) == direct
    assert launch_of(**{**worker, "TORCHELASTIC_RUN_ID": "another"}) != direct


def test_runs_with_no_launcher_share_nothing():
    assert launch_of() != launch_of()


def test_a_malformed_launch_name_is_refused(monkeypatch):
    monkeypatch.setenv("DUALPLANE_LAUNCH", "../elsewhere")
    with pytest.raises(ValueError, match="DUALPLANE_LAUNCH must read"):
        lifetime.current_launch()


def test_dead_launches_are_swept_and_no_others(monkeypatch, tmp_path):
    monkeypatch.setattr(lifetime, "ROOT", tmp_path)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        ended = lifetime.launch_name(process.pid)
    gone = [lifetime.folder_of(name) for name in (ended, f"{ended}-x", f"{os.getpid()}-1")]
    # In another container: torchrun may be between two sets of workers, a lone process is over, a supervisor lives.
    idle, restarting, lone, supervised = (
        tmp_path / f"dualplane-commits-{os.getuid()}-1-{name}" for name in ("7-7-idle", "7-7-new", "7-7", "8-8")
    )
    alive = lifetime.folder_of(f"{lifetime.launch_name(os.getpid())}-x")
    orphaned = lifetime.folder_of(f"{ended}-orphans")
    kept = [alive, tmp_path / "dualplane-commits-other", restarting, supervised, orphaned]
    for folder in (*gone, *kept, idle, lone):
        (folder / "state").mkdir(parents=True)
    for folder in (idle, idle / "state"):
        os.utime(folder, (0, 0))
    with contextlib.ExitStack() as locks:
        for folder in (supervised, orphaned / "state"):
            locks.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        rescue.sweep()
    assert set(tmp_path.iterdir()) == set(kept)


def test_a_folder_that_others_can_enter_is_not_used(monkeypatch, tmp_path):
    monkeypatch.setattr(lifetime, "ROOT", tmp_path)
    launch = lifetime.launch_name(os.getpid())
    lifetime.folder_of(launch).mkdir()
    lifetime.folder_of(launch).chmod(0o777)
    with pytest.raises(PermissionError):
        lifetime.claim(launch)


def _under_an_agent(launch, failing):
    os.environ.pop("DUALPLANE_LAUNCH", None)
    lifetime.current_launch = lambda: launch
    with dp.CommContext() as ctx:
        result = count_to(ctx, 2)
        if ctx.rank == failing:
            raise KeyError
    return result


def test_memory_is_freed_only_when_every_rank_ends_well(cluster):
    run_ranks(_under_an_agent, 2, cluster.launch("a"), 1)
    assert (
        resumed(one.result for one in run_ranks(_under_an_agent, 2, cluster.launch("a"), None)) == [("memory", 2)] * 2
    )
    assert not cluster.folder("a").exists()


def test_a_lone_process_starts_each_context_afresh():
    with pytest.raises(KeyError), dp.CommContext() as ctx:
        count_to(ctx, 2)
        raise KeyError
    assert not lifetime.folder_of(lifetime.current_launch()).exists()
    with dp.CommContext() as ctx:
        assert count_to(ctx, 2)["source"] == "fresh"


def test_a_closed_state_holds_no_memory_or_descriptor(tmp_path):
    def run():
        with dp.CommContext(device="cpu") as ctx:
            state = counter(ctx, tmp_path, every=1)
            state.sync()
            state.commit()
        gc.collect()
        return state, len(os.listdir("/proc/self/fd"))

    (_, before), (state, after) = run(), run()
    assert (state.commits, after) == (2, before)
    assert "dualplane-commits" not in Path("/proc/self/maps").read_text()
    with pytest.raises(dp.DualplaneError, match="closed"):
        state.commit()


def test_a_second_spawn_starts_afresh():
    for _ in range(2):
        assert resumed(dp.testing.spawn(count_to, 2, 1)) == [("fresh", 0)] * 2
