"""What a job pays for `dualplane status`, and how soon that answers, on 2 ranks.

    python benchmarks/status.py [--turns 5]

Calls are made back to back, in turns of half a second with and without the thread that samples their waits. The exit
status is 1 if a target is missed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import torch
from harness import OURS, Entry, Result, contest, table_head, table_row

import dualplane as dp
from dualplane.context import communicator_of

PEER = "no sampling"
TURN_SECONDS = 0.5
MOST_COST = 0.01
MOST_SECONDS = 2


def compare(ctx: dp.CommContext, name: str, call: Callable[[], object], turns: int) -> Result:
    source = communicator_of(ctx).status
    [seconds] = contest(ctx, {OURS: Entry(call, lambda _: True)}, 1)[OURS]
    count = int(TURN_SECONDS / seconds)

    def run() -> bool:
        for _ in range(count):
            call()
        return True

    def reopen() -> None:
        source.close()
        source.open()

    entries = {OURS: Entry(run, bool, reopen, False), PEER: Entry(run, bool, source.close, False)}
    samples = contest(ctx, entries, turns)
    reopen()
    return Result(name, {who: [seconds / count for seconds in each] for who, each in samples.items()})


def sampling_share(ctx: dp.CommContext) -> float:
    """The share of a core that the sampling thread takes. A difference of timings is too noisy to show it."""
    [thread] = [thread for thread in threading.enumerate() if thread.name == "dualplane-status"]
    clock = time.pthread_getcpuclockid(thread.ident)
    used = time.clock_gettime(clock)
    start = time.monotonic()
    while ctx.broadcast(time.monotonic() < start + 3):
        pass
    return (time.clock_gettime(clock) - used) / (time.monotonic() - start)


def time_command(pids: list[int]) -> float:
    start = time.monotonic()
    report = subprocess.check_output([sys.executable, "-m", "dualplane", "status", "--json", "--stacks"])
    seconds = time.monotonic() - start
    if pids not in [[row["pid"] for row in job["ranks"]] for job in json.loads(report)["jobs"]]:
        raise RuntimeError("the job is not listed")
    return seconds


def measure(ctx: dp.CommContext, turns: int) -> tuple[list[Result], float, list[float]]:
    tensor = torch.zeros(2)
    calls = {"barrier": ctx.barrier, "all_reduce in place, 8 B": lambda: ctx.all_reduce(tensor, out=tensor)}
    results = [compare(ctx, name, call, turns) for name, call in calls.items()]
    share = ctx.all_reduce(sampling_share(ctx), op="max")
    pids = ctx.all_gather(os.getpid())
    answers = []
    if ctx.rank == 0:
        answers.append(time_command(pids))
        os.kill(pids[1], signal.SIGSTOP)
        try:
            answers.append(time_command(pids))
        finally:
            os.kill(pids[1], signal.SIGCONT)
    ctx.barrier()
    return results, share, answers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    is_met = True
    for title, shared_memory in {"Shared memory": True, "gloo": False}.items():
        results, share, answers = dp.testing.spawn(measure, 2, args.turns, device="cpu", shared_memory=shared_memory)[0]
        print(f"\n### {title}\n", table_head([PEER]), *(table_row(result, [PEER]) for result in results), sep="\n")
        print(f"\nSampling takes {share:.3%} of a core (target: under {MOST_COST:.0%}).")
        print("The command takes {:.2f} s, and {:.2f} s with a rank stopped (target: under 2 s).".format(*answers))
        is_met &= share < MOST_COST and max(answers) < MOST_SECONDS
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
