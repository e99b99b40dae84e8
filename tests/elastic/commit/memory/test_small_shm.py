"""Commits under a container's limits: real mounts, and namespaces of their own."""

import ctypes
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

import dualplane as dp
from dualplane.context import communicator_of
from dualplane.elastic.commit.memory import segments
from dualplane.elastic.commit.saving import rescue
from dualplane.system import lifetime
from dualplane.testing._processes import run_ranks
from tests.elastic.support import advance, count_to, counter, die, logged, memory_of, resumed, run_alone

pytestmark = pytest.mark.netns

_FS, _MOUNTS, _IPC, _PIDS = 0x200, 0x20000, 0x8000000, 0x20000000
_libc = ctypes.CDLL(None)
BIG = {"size": 5_000_000}  # 40 MB of state


class Container:
    """Mounts and System V segments of its own, with Docker's 64 MB in /dev/shm."""

    def __init__(self, holder):
        self._holder = holder
        self.launch = f"{lifetime.launch_name(os.getpid())}-container"

    def shell(self, command):
        enter = ["nsenter", f"--target={self._holder}", "--mount", "--ipc"]
        return subprocess.run([*enter, "sh", "-ec", command], check=True, capture_output=True, text=True).stdout

    def leftovers(self):
        return self.shell("ls /dev/shm; tail -n +2 /proc/sysvipc/shm").splitlines()

    def run(self, fn, ranks, *args):
        return run_ranks(self._enter, ranks, fn, args)

    def results(self, fn, ranks, *args):
        outcomes = self.run(fn, ranks, *args)
        for error in filter(None, (outcome.error for outcome in outcomes)):
            raise error
        return [outcome.result for outcome in outcomes]

    def _enter(self, fn, args):
        assert _libc.unshare(_FS) == 0
        for kind in ("ipc", "mnt"):
            with open(f"/proc/{self._holder}/ns/{kind}") as namespace:
                assert _libc.setns(namespace.fileno(), 0) == 0
        os.environ["DUALPLANE_LAUNCH"] = self.launch
        return fn(*args)


@pytest.fixture
def container():
    command = ["unshare", "--mount", "--ipc", "sh", "-c", "mount -t tmpfs -o size=64m shm /dev/shm && echo && cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs the right to make namespaces")
        yield Container(holder.pid)


def _killed_at(last, path, settings):
    with logged() as messages, dp.CommContext(device="cpu") as ctx:
        state = counter(ctx, path, **settings)
        state.sync()
        while state.n < last:
            advance(ctx, state)
            state.commit()
        assert not messages
        communicator_of(ctx).closers.clear()
        ctx.barrier()
        die() if ctx.rank == 0 else ctx.barrier()


def _resume(path, settings):
    with dp.CommContext(device="cpu") as ctx:
        return count_to(ctx, 0, path, settings)


@pytest.mark.parametrize("shm", ["small", "full", "read-only"])
def test_commits_outlive_their_workers_whatever_room_dev_shm_has(container, tmp_path, shm):
    if shm == "full":
        container.shell("fallocate -l 64M /dev/shm/.others")
    if shm == "read-only":
        container.shell("mount -o remount,ro /dev/shm")
    root = tmp_path if shm == "read-only" else lifetime.SHM
    assert container.run(_with_root, 2, root, _killed_at, 20, None, BIG)[0].exitcode == -signal.SIGKILL
    assert resumed(container.results(_with_root, 2, root, _resume, None, BIG)) == [("memory", 20)] * 2
    assert shm != "small" or int(container.shell("du -sk /dev/shm").split()[0]) < 100
    container.results(_with_root, 1, root, rescue.release, container.launch)
    assert container.leftovers() == []


def _with_root(root, fn, *args):
    """The fork server chose its root before there was a container."""
    lifetime.ROOT = root
    return fn(*args)


def _grow_and_lose_the_folder(path):
    with dp.CommContext(device="cpu") as ctx:
        state = counter(ctx, path, **BIG)
        for _ in range(3):
            state.a = state.a.new_ones(len(state.a) * 11 // 10)
            state.commit()
        shutil.rmtree(memory_of(state).folder.parent)
        state.commit()
    assert rescue.release(lifetime.current_launch()) == []


def test_segments_that_are_outgrown_or_lose_their_links_are_freed(container, tmp_path):
    container.results(_grow_and_lose_the_folder, 1, tmp_path)
    assert dp.load_checkpoint(tmp_path)["a"].eq(1).all() and container.leftovers() == []


def _free_orphans(seconds_later):
    now = time.time
    time.time = lambda: now() + seconds_later
    segments.remove_orphans()


_LOOK_ALIKES = {0x65000001: 5453, 0x64000001: 4096}  # Sizes by key. Each has one of dualplane's two marks.


def _make_look_alikes():
    for key, nbytes in _LOOK_ALIKES.items():
        assert _libc.shmget(key, nbytes, 0o3600) >= 0


def test_a_dead_jobs_segments_are_freed_once_their_links_are_gone(container):
    container.run(_killed_at, 1, 2, None, BIG)
    container.results(_free_orphans, 1, 3600)
    container.shell("rm -r /dev/shm/*")
    container.results(_make_look_alikes, 1)
    container.results(_free_orphans, 1, 0)
    assert len(container.leftovers()) == 4
    container.results(_free_orphans, 1, 3600)
    assert {int(line.split()[0]) for line in container.leftovers()} == set(_LOOK_ALIKES)


def _in_new_pids(path, last):
    """One start of a container in its pod. It is killed at commit `last`, or returns where it resumed."""
    assert _libc.unshare(_PIDS | _MOUNTS) == 0
    reader, writer = os.pipe()
    if os.fork() == 0:
        try:
            assert _libc.mount(b"proc", b"/proc", b"proc", 0, None) == 0
            del os.environ["DUALPLANE_LAUNCH"]
            lifetime.machine.cache_clear()
            with dp.CommContext(device="cpu") as ctx:
                states = [counter(ctx, path), counter(ctx)]
                os.write(writer, repr([state.sync().commits for state in states]).encode())
                for state in states * last:
                    advance(ctx, state)
                    state.commit()
                if last:
                    os._exit(0)  # The first process of a namespace cannot kill itself.
        finally:
            os._exit(0)
    os.close(writer)
    os.wait()
    return os.read(reader, 100).decode()


def test_a_restarted_container_adopts_its_commit_and_sweeps_the_rest(container, tmp_path):
    starts = [container.results(_in_new_pids, 1, tmp_path, last)[0] for last in (3, 3)]
    assert len(container.leftovers()) == 1
    assert [*starts, *container.results(_in_new_pids, 1, tmp_path, 0)] == ["[0, 0]", "[3, 0]", "[6, 0]"]
    assert container.leftovers() == []


def test_a_commit_whose_volume_is_not_mounted_is_kept(container, tmp_path):
    for name in ("disk", "volume"):
        (tmp_path / name).mkdir()
    mount = f"mount --bind {tmp_path}/disk {tmp_path}/volume"
    container.shell(f"mount -t tmpfs disk {tmp_path}/disk; {mount}")
    container.run(_killed_at, 1, 4, tmp_path / "volume" / "run", {})
    container.shell(f"umount {tmp_path}/volume")
    container.results(rescue.release, 1, container.launch)
    container.shell(mount)
    assert resumed(container.results(_resume, 1, tmp_path / "volume" / "run", {})) == [("memory", 4)]


def _commit_in_a_read_only_directory(path):
    with dp.CommContext(device="cpu") as ctx:
        state = counter(ctx, path)
        state.sync()
        with pytest.raises(dp.StateError, match=f"cannot be written to {path}: Read-only"):
            state.commit()
        return state.commits


@pytest.mark.parametrize("last", [0, 2])
def test_a_read_only_directory_is_read_and_raises_at_the_first_commit(container, tmp_path, last):
    if last:
        run_alone(last, tmp_path)
    container.shell(f"mount --bind -o ro {tmp_path} {tmp_path}")
    assert container.results(_commit_in_a_read_only_directory, 2, Path(tmp_path)) == [last] * 2
    assert container.results(rescue.release, 1, container.launch) == [[]] and container.leftovers() == []
