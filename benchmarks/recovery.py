"""How long a restart takes, and how much throughput a job keeps when a worker is killed every 15 s.

python -m benchmarks.recovery [--kills 4] [--no-cold] [--plot docs/recovery.png]
"""

from __future__ import annotations

import argparse
import os
import signal
import statistics
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.watched_job import WatchedJob, watch

RANKS = 2
PERIOD = 15.0  # seconds between kills
CALM = 7.0  # the last seconds of each period, when the job has long recovered, give the undisturbed rate
TIMEOUT = 3.0
JOB = ("--width=1024", "--batch-size=400", "--save-every=100", f"--timeout={TIMEOUT}")


class Run(NamedTuple):
    times: list[float]  # of rank 0's finished steps, from the start of the disturbed stretch
    steps: list[int]
    calm_rate: float
    disturbed_rate: float
    restarts: list[float]


def disturb(job: WatchedJob, rank: int, number: int) -> float:
    """Signal a worker, and return the seconds until a new one has finished a step."""
    workers, index, start = job.workers(), len(job.events), time.monotonic()
    os.kill(workers[rank], number)
    return job.next_event(lambda event: event.phase == "load" and event.pid not in workers.values(), index).time - start


def progress_at(job: WatchedJob, moment: float) -> tuple[float, int]:
    """Wait for the first step that rank 0 finishes after `moment`."""
    time.sleep(max(0, moment - time.monotonic()))
    event = job.next_event(lambda event: event.phase == "load" and event.rank == 0)
    return event.time, event.step


def measure(job: WatchedJob, kills: int) -> Run:
    """Calm and disturbed stretches take turns, since a shared machine's speed drifts by more than a restart costs."""
    job.next_event(lambda event: event.step >= 50)  # half-way to a checkpoint: the average loss
    start = end = progress_at(job, 0)
    restarts, calm_steps, calm_seconds = [], 0, 0.0
    for kill in range(kills):
        restarts.append(disturb(job, kill % RANKS, signal.SIGKILL))
        settled = progress_at(job, start[0] + (kill + 1) * PERIOD - CALM)
        end = progress_at(job, start[0] + (kill + 1) * PERIOD)
        calm_steps, calm_seconds = calm_steps + end[1] - settled[1], calm_seconds + end[0] - settled[0]
    calm_rate = calm_steps / calm_seconds
    shown = [e for e in job.events if e.phase == "load" and e.rank == 0 and start[0] <= e.time <= end[0]]
    times, steps = [e.time - start[0] for e in shown], [e.step - start[1] for e in shown]
    return Run(times, steps, calm_rate, steps[-1] / times[-1], restarts)


def plot(runs: dict[str, Run], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for (name, run), color in zip(runs.items(), ("tab:blue", "tab:orange"), strict=True):
        label = f"{name}: keeps {run.disturbed_rate / run.calm_rate:.0%}"
        axes.step(run.times, run.steps, where="post", color=color, label=label)
        axes.axline((0, 0), slope=run.calm_rate, color=color, linestyle=":", linewidth=1, label="  undisturbed")
    axes.set(xlabel="seconds", ylabel="steps", title=f"{RANKS} ranks, one SIGKILL every {PERIOD:g} s")
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f}-{max(seconds):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=4)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--no-cold", action="store_true", help="skip the cold restarts of the same script")
    args = parser.parse_args()
    with watch("warm", RANKS, *JOB) as job:
        warm = measure(job, args.kills)
        stall = disturb(job, 1, signal.SIGSTOP)
    with watch("stock", RANKS, *JOB, max_restarts=args.kills) as job:
        stock = measure(job, args.kills)

    print("SIGKILL to the next finished step, median (range):")
    print(f"  run_elastic                       {spread(warm.restarts)}")
    if not args.no_cold:
        with watch("cold", RANKS, *JOB, max_restarts=3) as job:
            job.next_event(lambda event: event.step >= 5)
            cold = [disturb(job, 1, signal.SIGKILL) for _ in range(3)]
        ratio = statistics.median(cold) / statistics.median(warm.restarts)
        print(f"  the same script, cold by torchrun {spread(cold)}: {ratio:.0f}x as long")
    print(f"  stock torch, cold by torchrun     {spread(stock.restarts)}")
    print(f"SIGSTOP to the next finished step: {stall:.2f} s, with a timeout of {TIMEOUT:g} s")
    print(f"Steps a second, undisturbed and with a kill every {PERIOD:g} s:")
    runs = {"run_elastic, a commit every step": warm, "torchrun, torch.save every 100 steps": stock}
    for name, run in runs.items():
        print(f"  {name:38}{run.calm_rate:6.1f}{run.disturbed_rate:6.1f}  {run.disturbed_rate / run.calm_rate:.1%}")
    if args.plot:
        plot(runs, args.plot)


if __name__ == "__main__":
    main()
