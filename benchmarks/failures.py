"""Inject each fault into real ranks, and time how long the others take to raise, beside stock torch on gloo.

    python benchmarks/failures.py [--only WORD] [--runs 3] [--timeout 2]

Both libraries get the same short timeout, so a stock time at the timeout stands for a hang: its default is 30 min.
The network's faults need the right to make network namespaces.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import dualplane as dp
from dualplane.testing._processes import run_ranks

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


class Stock:
    """torch.distributed under the context's names."""

    def __init__(self, timeout):
        dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))
        self.rank, self.barrier, self.send = dist.get_rank(), dist.barrier, dist.send

    def broadcast(self, value, src=0):
        dist.broadcast(value, src)

    def all_reduce(self, value, out=None):
        dist.all_reduce(value)

    def all_gather(self, value):
        dist.all_gather_object([None] * dist.get_world_size(), value)

    def recv(self, src):
        dist.recv(torch.empty(1), src)


def busy():
    time.sleep(600)


def all_but_the_last(call, instead=busy):
    return lambda ctx: instead() if ctx.rank == 2 else call(ctx)


def barrier(ctx):
    ctx.barrier()


def reduce_for_ever(ctx):
    value = torch.zeros(16 << 20)
    while True:
        ctx.all_reduce(value, out=value)


def send_signal(number, rank=2):
    return lambda pids, net: os.kill(pids[rank], number)


@dataclasses.dataclass
class Fault:
    work: Callable  # what each rank does
    watched: tuple[int, ...] = (0, 1)  # the ranks that should raise
    strike: Callable | None = None  # done from outside, a moment after the work has begun
    slow: bool = False  # it takes the timeout, so it is run once
    hosts: int = 1


ALL = (0, 1, 2)
ONE = torch.ones(1)
FAULTS = {
    "different calls": Fault(lambda ctx: ctx.barrier() if ctx.rank == 2 else ctx.broadcast(ONE), ALL),
    "different roots": Fault(lambda ctx: ctx.broadcast(ONE, src=ctx.rank), ALL),
    "different shapes": Fault(lambda ctx: ctx.all_reduce(torch.ones(6 if ctx.rank == 2 else 800)), ALL),
    "a value that cannot be sent": Fault(lambda ctx: ctx.all_gather(threading.Lock() if ctx.rank == 2 else 1), ALL),
    "every rank sends first": Fault(lambda ctx: ctx.send(ONE, dst=(ctx.rank + 1) % 3), ALL),
    "a rank raises": Fault(all_but_the_last(barrier, lambda: int("seven"))),
    "a rank exits early": Fault(all_but_the_last(barrier, sys.exit)),
    "a rank is killed": Fault(all_but_the_last(barrier), strike=send_signal(signal.SIGKILL)),
    "killed in a 64 MB all_reduce": Fault(reduce_for_ever, strike=send_signal(signal.SIGKILL)),
    "killed, and it has a forked worker": Fault(
        all_but_the_last(barrier, lambda: busy() if os.fork() else (time.sleep(5), os._exit(0))),
        strike=send_signal(signal.SIGKILL),
    ),
    "killed, while a rank waits on a live peer": Fault(
        lambda ctx: busy() if ctx.rank else ctx.recv(src=1), (0,), send_signal(signal.SIGKILL)
    ),
    "Ctrl-C in a wait": Fault(all_but_the_last(barrier), (0,), send_signal(signal.SIGINT, 0)),
    "a rank is stuck in its own code": Fault(all_but_the_last(barrier), slow=True),
    "a rank is stopped": Fault(reduce_for_ever, strike=send_signal(signal.SIGSTOP), slow=True),
    "a partition": Fault(reduce_for_ever, (0, 1, 2, 3), lambda pids, net: net.partition([0], [1]), True, 2),
    "a host vanishes": Fault(reduce_for_ever, (0, 1), lambda pids, net: net.vanish(1), True, 2),
}


def run_rank(name, library, timeout, directory, hosts):
    rank = int(os.environ["RANK"])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    if hosts:
        hosts[rank // 2].enter()
        os.environ.update(MASTER_ADDR=hosts[0].address, TORCHELASTIC_USE_AGENT_STORE="False")
    with contextlib.ExitStack() as stack:
        if library == "stock":
            ctx = Stock(timeout)
        else:
            ctx = stack.enter_context(dp.CommContext(timeout=timeout, shared_memory=library == "shm"))
        ctx.barrier()
        note(directory / f"ready {rank}", os.getpid())
        wait_for((directory / "go").exists, 60)
        if rank not in FAULTS[name].watched:
            return FAULTS[name].work(ctx)
        try:
            FAULTS[name].work(ctx)
            ending = "no error"
        except (Exception, KeyboardInterrupt) as error:
            ending = type(error).__name__
        note(directory / f"end {rank}", [ending, time.monotonic()])
        busy()  # so that no peer is helped by this rank's exit


def note(path, value):
    path.with_suffix(".part").write_text(json.dumps(value))
    path.with_suffix(".part").rename(path)


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)


def measure(name, library, timeout):
    """How the watched ranks ended, and the seconds from the fault until the last of them had."""
    fault = FAULTS[name]
    size = 3 if fault.hosts == 1 else 4
    with contextlib.ExitStack() as stack:
        directory, net = Path(stack.enter_context(tempfile.TemporaryDirectory())), None
        if fault.hosts > 1:
            from tests.support.hosts import Network

            net = stack.enter_context(Network(fault.hosts))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        pool.submit(run_ranks, run_rank, size, name, library, timeout, directory, net and net.hosts)
        ready = [directory / f"ready {rank}" for rank in range(size)]
        wait_for(lambda: all(path.exists() for path in ready), 60)
        pids = [json.loads(path.read_text()) for path in ready]
        began = time.monotonic()
        (directory / "go").touch()
        if fault.strike:
            time.sleep(0.15)
            began = time.monotonic()
            fault.strike(pids, net)
        ends = {pids[rank]: directory / f"end {rank}" for rank in fault.watched}
        wait_for(lambda: all(end.exists() or not is_alive(pid) for pid, end in ends.items()), 2 * timeout + 1)
        endings = [
            json.loads(end.read_text()) if end.exists() else ["hangs" if is_alive(pid) else "aborts", time.monotonic()]
            for pid, end in ends.items()
        ]
        for pid in filter(is_alive, pids):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    return ", ".join(sorted({ending for ending, _ in endings})), max(when for _, when in endings) - began


def is_alive(pid):
    return os.path.exists(f"/proc/{pid}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a part of the faults' names")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=2)
    args = parser.parse_args()
    print("| fault | shared memory | gloo | stock torch |\n|---|---|---|---|")
    for name, fault in FAULTS.items():
        if args.only in name:
            cells = []
            for library in ("shm", "gloo", "stock"):
                count = 1 if fault.slow or library == "stock" else args.runs
                endings, seconds = zip(*(measure(name, library, args.timeout) for _ in range(count)), strict=True)
                cells.append(f"{' or '.join(sorted(set(endings)))}: {statistics.median(seconds):.3f} s")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
