"""Running a function on local ranks, forked from a server that has already imported torch."""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import multiprocessing.connection
import os
import pickle
import secrets
import socket
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from dualplane import accelerator
from dualplane.elastic.commit.saving import rescue
from dualplane.errors import DualplaneError, UsageError, ignoring, raise_if_interruption
from dualplane.system import lifetime

PRELOAD = ["dualplane.testing"]  # what the fork server imports, once for all ranks
_GRACE_SECONDS = 10.0  # how long the other ranks may go on after one has failed


class Outcome(NamedTuple):
    result: Any = None
    error: BaseException | None = None
    exitcode: int | None = None


class RankTraceback(Exception):
    """Where an error was raised, in the process that raised it."""


class _TaskPickler(pickle.Pickler):
    """A pickler that refuses the functions and classes which a rank would not find."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
            file = _main_file()
            if file is None or os.path.basename(file) == "__main__.py":  # multiprocessing does not import that again
                where = "in a package's __main__.py" if file else "in a notebook, at a prompt or with `python -c`"
                raise UsageError(
                    f"spawn's ranks cannot import {value.__qualname__}, which was defined {where}. Move it to a file"
                    f"{' of its own' if file else ''}."
                )
        return NotImplemented


def _main_file() -> str | None:
    file = getattr(sys.modules["__main__"], "__file__", None)
    return file if file is not None and os.path.isfile(file) else None


@contextlib.contextmanager
def _main_file_or_none() -> Iterator[None]:
    """multiprocessing has each child run the main module's `__file__`, even if that is "<stdin>"."""
    main = vars(sys.modules["__main__"])
    hidden = {"__file__": main.pop("__file__")} if "__file__" in main and _main_file() is None else {}
    try:
        yield
    finally:
        main.update(hidden)


def run_ranks(fn: Callable[..., Any], world_size: int, *args: Any) -> list[Outcome]:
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
        env["NCCL_HOSTID"] = (
            f"{launch}-{rank}"  # NCCL lets ranks share a GPU only if they seem to be on different hosts
        )
    return env


def _collect(ranks: list[tuple[Any, Connection]]) -> list[Outcome]:
    for _, pipe in ranks:  # start together, so that a short timeout is not spent on a peer's imports
        with ignoring(EOFError, OSError):
            pipe.recv_bytes()
    for _, pipe in ranks:
        with ignoring(OSError):
            pipe.send_bytes(b"go")
    outcomes = [Outcome()] * len(ranks)
    running, deadline = dict(enumerate(ranks)), None
    while running and (deadline is None or time.monotonic() < deadline):
        multiprocessing.connection.wait([end for p, pipe in running.values() for end in (pipe, p.sentinel)], 0.5)
        for rank, (process, pipe) in list(running.items()):
            if not process.is_alive() or pipe.poll():
                outcomes[rank] = _read_outcome(rank, process, pipe)
                del running[rank]
                if outcomes[rank].exitcode != 0 or outcomes[rank].error:
                    deadline = deadline or time.monotonic() + _GRACE_SECONDS
    return outcomes


def _read_outcome(rank: int, process: Any, pipe: Connection) -> Outcome:
    try:
        result, error, trace = pickle.loads(pipe.recv_bytes()) if pipe.poll() else (None, None, None)
    except (EOFError, ConnectionError):
        result = error = trace = None
    if error is not None:
        error.__cause__ = RankTraceback(f"on rank {rank}:\n{trace}")
    process.join(_GRACE_SECONDS)
    return Outcome(result, error, process.exitcode)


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
    _reseed()
    try:
        try:
            fn, args = pickle.loads(task)
        finally:
            pipe.send_bytes(b"ready")
            pipe.recv_bytes()
        threading.Thread(target=_die_with_parent, args=(pipe,), name="dualplane-parent", daemon=True).start()
        report = pickle.dumps((fn(*args), None, None))
    except SystemExit:
        raise
    except BaseException as error:
        report = pickle.dumps((None, _portable(error), traceback.format_exc()))
    pipe.send_bytes(report)


def _reseed() -> None:
    """Forked ranks would all draw the same numbers, which separately started ones do not."""
    np.random.seed()
    torch.default_generator.seed()


def _die_with_parent(pipe: Connection) -> None:
    with ignoring(EOFError, OSError):
        pipe.recv_bytes()
    os._exit(1)


def _portable(error: BaseException) -> BaseException:
    """The error, or if it does not survive pickling, one with its text."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return DualplaneError(f"{type(error).__name__}: {error}")
    return error
