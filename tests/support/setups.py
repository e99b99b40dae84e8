"""The ways in which ranks can be connected, and pools of long-lived ranks that tests send functions to."""

import contextlib
import dataclasses
import os
import secrets
import signal
import threading
import traceback
from multiprocessing.connection import Client, Listener, wait

import pytest

import dualplane as dp
from dualplane.config import SIZES
from dualplane.testing._processes import run_ranks
from dualplane.world import host

TINY = {"inline": 384, "frame": 256, "alone": 160, "chunk": 512, "segment": 512, "ring": 1536, "cold": 1024}
TINY |= {"offer": 128, "piece": 256, "far_slice": 256, "device_alone": 160, "device_bucket": 512, "device_chunk": 1024}
_PATIENCE = 100  # seconds for one function


@dataclasses.dataclass(frozen=True)
class Setup:
    hosts: str  # a letter for each rank: ranks with the same one can share memory
    device: str = "cpu"  # or "cuda"
    data_backend: str = "auto"
    shared_memory: bool = True
    tiny: bool = True  # whether thresholds are shrunk, so that small inputs cross them all

    def prepare(self):
        """Make this process, one of the ranks, fit the set-up. Returns the options to open a context with."""
        host._machine_hint = lambda: self.hosts[int(os.environ["RANK"])]
        vars(SIZES).update(TINY if self.tiny else {}, fan_out=2)
        device = "cpu" if self.device == "cpu" else None
        return {"device": device, "data_backend": self.data_backend, "shared_memory": self.shared_memory, "timeout": 30}


SETUPS = {
    "alone": Setup("a"),
    "shm-2": Setup("aa", tiny=False),
    "shm-pair": Setup("aa"),
    "shm-3": Setup("aaa"),
    "gloo-2": Setup("aa", shared_memory=False),
    "two-hosts": Setup("abbab"),
    "three-levels": Setup("abac"),
    "nccl-1": Setup("a", "cuda", "nccl"),
    "nccl-2": Setup("aa", "cuda", "nccl", tiny=False),
    "nccl-3": Setup("aaa", "cuda", "nccl"),
    "staged-2": Setup("aa", "cuda", "gloo"),
    "cuda-staged": Setup("aba", "cuda", "gloo"),
}


def param(name):
    return pytest.param(name, marks=[pytest.mark.gpu] if SETUPS[name].device == "cuda" else [])


def simulated(reason):
    """Marks a `gpu` test that looks inside the simulation, or makes a mistake that would hang a real GPU."""
    return pytest.mark.gpu(simulated_only=reason)


def on(*names):
    """Run a test's `ranks` fixture on these set-ups, and not on all."""
    return pytest.mark.parametrize("setup", [param(name) for name in names])


class Pool:
    """`pool(fn, *args)` runs `fn(ctx, *args)` on every rank, and returns the results by rank.

    The context lives on from one function to the next, unless one fails.
    """

    def __init__(self, setup):
        self.setup, self.size, self._ranks = setup, len(setup.hosts), []

    def __call__(self, fn, *args):
        try:
            if not self._ranks:
                self._start()
            results, failures = zip(*self._ask((fn, args)), strict=True)
            if any(failures):
                self._ask(None)
        except BaseException:
            self._kill()
            raise
        if any(failures):
            pytest.fail(min(filter(None, failures))[1], pytrace=False)
        return list(results)

    def close(self):
        for _, _, line in self._ranks:
            line.close()
        if self._ranks:
            self._ranks = []
            self._runner.join()

    def _start(self):
        with Listener(f"\0dualplane-tests-{secrets.token_hex(8)}", backlog=self.size) as listener:
            args = (_serve, self.size, self.setup, listener.address)
            self._runner = threading.Thread(target=run_ranks, args=args, daemon=True)
            self._runner.start()
            lines = [listener.accept() for _ in range(self.size)]
        self._ranks = sorted((*line.recv(), line) for line in lines)

    def _ask(self, task):
        for _, _, line in self._ranks:
            line.send(task)
        answers = []
        for rank, _, line in self._ranks:
            if not wait([line], _PATIENCE):
                raise TimeoutError(f"rank {rank} hangs. The ranks before it answered {answers}")
            answers.append(line.recv())
        return answers

    def _kill(self):
        for _, pid, _ in self._ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.close()


def _serve(setup, address):
    rank, line = int(os.environ["RANK"]), Client(address)
    line.send((rank, os.getpid()))
    options = setup.prepare()
    with contextlib.suppress(EOFError):
        while True:
            task = line.recv()
            if task is not None:
                line.send(_serve_in_one_context(task, line, options, rank))
            else:
                line.send(None)


def _serve_in_one_context(task, line, options, rank):
    """Returns the last answer, which is sent once the context has closed."""
    try:
        with dp.CommContext(**options) as ctx:
            while task is not None:
                fn, args = task
                line.send((fn(ctx, *args), None))
                try:
                    task = line.recv()
                except EOFError:
                    raise SystemExit from None
    except (Exception, pytest.fail.Exception) as error:
        is_echo = isinstance(error, dp.RemoteError | dp.PeerLostError)
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        values = "".join(f"  {name} = {value!r:.300}\n" for name, value in frame.f_locals.items())
        return None, (is_echo, f"on rank {rank}:\n{traceback.format_exc()}{values}")
    return None
