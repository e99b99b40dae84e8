"""Joining a job that is incomplete, inconsistent, or not the first on its store."""

import os
import signal
import socket
import time

import msgpack
import torch.distributed as dist

import dualplane as dp
from dualplane.errors import UsageError
from dualplane.health import liveness
from dualplane.testing._processes import run_ranks
from dualplane.world import launcher, rendezvous, world
from tests.support.failures import PROMPTLY, assert_blames, caught, die, my_rank, parametrize_at_once, results
from tests.support.torchrun import free_port


def _join_without(absent):
    return None if my_rank() == absent else caught(dp.CommContext, timeout=1)


@parametrize_at_once("absent", [0, 2])
def test_a_rank_that_never_joins_is_named(absent):
    errors = results(run_ranks(_join_without, 3, absent))
    del errors[absent]
    for error in errors:
        assert_blames(error, dp.CommTimeoutError, [absent], "did not join within 1 s")


def _differ(term):
    options = {}
    if my_rank() == 2:
        if term == "dualplane version":
            world.__version__ = "0.0.0"
        elif term == "claim to be rank 1":
            os.environ["RANK"] = "1"
        else:
            options = {term: term == "allow_pickle"}
    if term == "world_size":
        options = {}
        os.environ["WORLD_SIZE"] = "4" if my_rank() == 0 else "3"
    return caught(dp.CommContext, **options)


@parametrize_at_once(
    ("term", "blamed"),
    [("dualplane version", 2), ("shared_memory", 2), ("allow_pickle", 2), ("world_size", 0), ("claim to be rank 1", 1)],
)
def test_ranks_that_differ_all_raise(term, blamed):
    for error in results(run_ranks(_differ, 3, term)):
        assert_blames(error, dp.MismatchError, [blamed], term)


def _die_while_joining(victim, step):
    if my_rank() == victim:
        owner, name = {
            "links": (liveness, "connect"),
            "host": (world.Host, "attach"),
            "gloo": (world.Groups, "_make_public"),
        }[step]
        setattr(owner, name, lambda *_: (time.sleep(0.1), die()))
    began = time.monotonic()
    return caught(dp.CommContext), time.monotonic() - began


@parametrize_at_once(("victim", "step"), [(0, "links"), (2, "links"), (1, "host"), (2, "gloo")])
def test_a_death_while_joining_is_named(victim, step):
    outcomes = run_ranks(_die_while_joining, 3, victim, step)
    assert outcomes.pop(victim).exitcode == -signal.SIGKILL
    for error, seconds in results(outcomes):
        assert_blames(error, dp.PeerLostError, [victim])
        assert seconds < PROMPTLY
    assert [outcome.exitcode for outcome in outcomes] == [0, 0]


def _join_a_used_store(path):
    """The store holds a finished rendezvous, and then one whose rank 0 has gone. Rank 0 comes last to both."""
    store, rank, seen = dist.FileStore(path), my_rank(), []
    for attempt in range(3):
        time.sleep(0.1 * (rank == 0))
        with dp.CommContext(store=store, rank=rank, world_size=2) as ctx:
            if rank == 0 and attempt == 1:
                store.set(rendezvous._INVITATION, msgpack.packb(["dualplane/stale", None]))
            seen.append(ctx.all_gather(attempt))
    return seen


def test_keys_of_earlier_attempts_do_no_harm(tmp_path):
    assert results(run_ranks(_join_a_used_store, 2, str(tmp_path / "store"))) == [[[0, 0], [1, 1], [2, 2]]] * 2


def _start_by_srun(port):
    rank = os.environ["RANK"]
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_USE_AGENT_STORE"):
        del os.environ[name]
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NTASKS="2", SLURM_STEP_ID="0", SLURM_JOB_ID="7")
    os.environ.update(SLURM_STEP_NODELIST="127.0.0.[1-2]", MASTER_PORT=str(port))
    seen = []
    for _ in range(2):
        with dp.CommContext() as ctx:
            seen.append(ctx.all_gather(ctx.local_rank))
    return seen


def test_srun_s_tasks_find_each_other():
    assert results(run_ranks(_start_by_srun, 2, free_port())) == [[[0, 1], [0, 1]]] * 2


def _meet_at_a_bad_port():
    launcher._RIVAL_SECONDS = 0.2  # what has the port never answers
    del os.environ["TORCHELASTIC_USE_AGENT_STORE"]
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        os.environ.update(RANK="1", WORLD_SIZE="2", MASTER_PORT=str(taken.getsockname()[1]))
        no_server = caught(dp.CommContext, timeout=0.2)
        taken.listen()
        os.environ["RANK"] = "0"
        return no_server, caught(dp.CommContext)


def test_a_store_that_is_not_there_or_cannot_be_served():
    [(no_server, no_port)] = results(run_ranks(_meet_at_a_bad_port, 1))
    assert_blames(no_server, dp.CommTimeoutError, [0], "MASTER_ADDR")
    assert_blames(no_port, UsageError, [], "cannot serve", "MASTER_PORT")
