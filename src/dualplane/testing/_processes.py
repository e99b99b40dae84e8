"""Running a function on local ranks, forked from a server that has already imported torch."""

import contextlib
import io
import math
import multiprocessing
import multiprocessing.connection
import os
import pickle
import secrets
import socket
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from dualplane import accelerator
from dualplane.elastic.commit.saving import rescue
from dualplane.errors import DualplaneError, UsageError, ignoring, raise_if_interruption
from dualplane.launch.common.forking import read_generators
from dualplane.launch.common.messages import Raised
from dualplane.launch.worker.program import find_main_file
from dualplane.system import lifetime

PRELOAD = ["dualplane.testing"]  # what the fork server imports, once for all ranks
_GRACE_SECONDS = 10.0  # how long the other ranks may go on after one has failed


class RankOutcome(NamedTuple):
    """The way in which a rank ended. One that was still running when it was given up has no exit code."""

    result: Any = None
    error: BaseException | None = None
    exitcode: int | None = None


class _TaskPickler(pickle.Pickler):
    """A pickler that refuses the functions and classes which a rank would not find."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
            file = find_main_file()
            if file is None or os.path.basename(file) == "__main__.py":  # multiprocessing does not import that again
                where = "in a package's __main__.py" if file else "in a notebook, at a prompt or with `python -c`"
                raise UsageError(
                    f"spawn's ranks cannot import {value.__qualname__}, which was defined {where}. Move it to a file"
                    f"{' of its own' if file else ''}."
                )
        return NotImplemented


@contextlib.contextmanager
def _main_file_or_none() -> Iterator[None]:
    """multiprocessing has each child run the main module's `__file__`, even if that is "<stdin>"."""
    main = vars(sys.modules["__main__"])
    hidden = {"__file__": main.pop("__file__")} if "__file__" in main and find_main_file() is None else {}
    try:
        yield
    finally:
        main.update(hidden)


def run_ranks(fn: Callable[..., Any], world_size: int, *args: Any) -> list[RankOutcome]:
    """Run `fn(*args)` in processes that have a launcher's variables. Failures and deaths are reported, not raised."""
    if not isinstance(world_size, int) or world_size < 1:
        raise UsageError(f"world_size={world_size!r} is not valid: it is a number of processes, 1 or more.")
    task = io.BytesIO()
    try:
        _TaskPickler(task).dump((fn, args))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise_if_interruption(error)
        raise UsageError(
            f"the function must be defined at a module's top level, and its arguments picklable: {error}"
        ) from error
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(PRELOAD)
    launch = f"{lifetime.launch_name(os.getpid())}-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(rescue.release, launch)
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        ranks = []
        for rank in range(world_size):
            pipe, theirs = forks.Pipe()
            env = _environment(rank, world_size, store.port, launch)
            process = forks.Process(target=_run_rank, args=(task.getvalue(), env, theirs), name=f"rank {rank}")
            with _main_file_or_none():
                process.start()
            theirs.close()
            cleanup.callback(_end, process, pipe)
            ranks.append((process, pipe))
        return _collect(ranks)


def _environment(rank: int, world_size: int, port: int, launch: str) -> dict[str, str]:
    env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **os.environ}
    env |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size)}
    env |= {"LOCAL_WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    env |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "DUALPLANE_LAUNCH": launch}
    if 0 < accelerator.device_count() < world_size:
        # NCCL lets ranks share a GPU only if they seem to be on different hosts.
        env["NCCL_HOSTID"] = f"{launch}-{rank}"
    return env


def _collect(ranks: list[tuple[Any, Connection]]) -> list[RankOutcome]:
    for _, pipe in ranks:  # start together, so that a short timeout is not spent on a peer's imports
        with ignoring(EOFError, OSError):
            pipe.recv_bytes()
    for _, pipe in ranks:
        with ignoring(OSError):
            pipe.send_bytes(b"go")
    outcomes = [RankOutcome()] * len(ranks)
    running = dict(enumerate(ranks))
    deadline = math.inf
    while running and time.monotonic() < deadline:
        multiprocessing.connection.wait([end for p, pipe in running.values() for end in (pipe, p.sentinel)], 0.5)
        for rank, (process, pipe) in list(running.items()):
            if not process.is_alive() or pipe.poll():
                outcomes[rank] = _read_outcome(rank, process, pipe)
                del running[rank]
                if outcomes[rank].exitcode != 0 or outcomes[rank].error:
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    return outcomes


def _read_outcome(rank: int, process: Any, pipe: Connection) -> RankOutcome:
    result = raised = error = None
    with contextlib.suppress(EOFError, ConnectionError):
        if pipe.poll():
            result, raised = pickle.loads(pipe.recv_bytes())
    if raised is not None:
        error = raised.rebuild(f"on rank {rank}:\n{raised.traceback}", fallback=DualplaneError(raised.text))
    process.join(_GRACE_SECONDS)
    return RankOutcome(result, error, process.exitcode)


def _end(process: Any, pipe: Connection) -> None:
    process.kill()
    process.join()
    process.close()
    pipe.close()


def _run_rank(task: bytes, env: dict[str, str], pipe: Connection) -> None:
    os.environ.clear()
    os.environ.update(env)
    multiprocessing.set_start_method(None, force=True)
    torch.set_num_threads(int(env.get("OMP_NUM_THREADS", "1")))
    for reseed in read_generators():  # or all ranks would draw the same numbers
        reseed()
    try:
        try:
            fn, args = pickle.loads(task)
        finally:
            pipe.send_bytes(b"ready")
            pipe.recv_bytes()
        threading.Thread(target=_die_with_parent, args=(pipe,), name="dualplane-parent", daemon=True).start()
        report = pickle.dumps((fn(*args), None))
    except SystemExit:
        raise
    except BaseException as error:
        report = pickle.dumps((None, Raised.capture(error)))
    pipe.send_bytes(report)


def _die_with_parent(pipe: Connection) -> None:
    with ignoring(EOFError, OSError):
        pipe.recv_bytes()
    os._exit(1)
