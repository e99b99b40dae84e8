"""Shared memory and sockets: the fallback, who can reach them, how long they live, and what they cost."""

import os
import resource
import socket
import stat
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from benchmarks import soak
from dualplane.context import communicator_of
from dualplane.system import sockets
from dualplane.testing._processes import run_ranks
from dualplane.world import host
from dualplane.world.host import Host
from tests.support.failures import both_transports, logged, my_rank, results

_NOBODY = 65534


def _open_without_shared_memory(lack):
    if my_rank() == 1 and lack == "missing":
        del os.memfd_create
    elif my_rank() == 1 and lack == "no extension":
        host.HAS_CORE = False
    elif my_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, ({"full": 1 << 20, "nearly full": 5 << 20}[lack],) * 2)
    with logged() as messages:
        for _ in range(2):
            with dp.CommContext() as ctx:
                total = ctx.all_reduce(torch.ones(1 << 20)).sum().item()
    return total, communicator_of(ctx).hosts, messages


@pytest.mark.parametrize("lack", ["missing", "no extension", "full", "nearly full"])
def test_a_rank_without_shared_memory_falls_back_with_one_warning(lack):
    totals, hosts, messages = zip(*results(run_ranks(_open_without_shared_memory, 3, lack)), strict=True)
    assert totals == (3 << 20,) * 3
    assert hosts == (((0, 2), (1,)),) * 3
    assert [len(own) for own in messages] == [0, 1, 0]
    assert "shared memory is not available" in messages[1][0]


def _look_at_own_files(ctx):
    ctx.all_reduce(torch.ones(1 << 20))
    segments, listeners = [], []
    for path in list(Path("/proc/self/fd").iterdir()):
        try:
            target = os.readlink(path)
        except FileNotFoundError:  # closed since the listing, by the listing itself or by another thread
            continue
        if "dualplane" in target:
            segments.append((stat.S_IMODE(path.stat().st_mode), path.stat().st_nlink))
    for sock in list(sockets._private):
        if sock.fileno() >= 0 and sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            listeners.append(sock.getsockname())
    return segments, listeners


def test_segments_are_private_and_nameless_and_only_status_listens_once_the_job_has_met():
    for segments, listeners in dp.testing.spawn(_look_at_own_files, 2):
        assert set(segments) == {(0o600, 0)}  # with no name, a segment ends with its last process
        assert [name[:18] for name in listeners] == [b"\0dualplane-status-"]


def _call(address, secret, rank, user):
    """Greet this test's own listener as some user. Returns the socket."""
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    own = os.geteuid()
    os.seteuid(user)
    try:
        sock.connect(address)
    finally:
        os.seteuid(own)
    sockets.greet(sock, secret, rank)
    return sock


def _first_caller_taken(secret, user):
    own = Host(True, 2)
    with _call(own.address, secret, 7, user), _call(own.address, "secret", 1, os.geteuid()):
        return next(sockets.callers(own._listener, "secret", lambda: None))[0]


@pytest.mark.parametrize(("secret", "user", "taken"), [("secret", None, 7), ("wrong", None, 1), ("secret", _NOBODY, 1)])
def test_only_the_job_s_own_user_with_its_secret_gets_in(secret, user, taken):
    if user and os.geteuid():
        pytest.skip("only root can call as another user")
    assert results(run_ranks(_first_caller_taken, 1, secret, user or os.geteuid())) == [taken]


def _work_without_the_store(path, shared_memory):
    store = dist.FileStore(path)
    with dp.CommContext(store=store, rank=my_rank(), world_size=2, shared_memory=shared_memory) as ctx:
        ctx.barrier()
        if ctx.rank == 0:
            os.rename(path, f"{path}.away")
        ctx.barrier()
        soak.mixed_calls(ctx, 110)
        time.sleep(0.3 * ctx.rank)
        ctx.barrier()
    return os.path.exists(path)  # any use of the store would have made the file anew


@both_transports
def test_calls_and_waits_do_not_touch_the_store(tmp_path, shared_memory):
    assert results(run_ranks(_work_without_the_store, 2, str(tmp_path / "store"), shared_memory)) == [False, False]
