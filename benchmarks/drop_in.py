"""How soon a killed worker is back in an unchanged script, under `dualplane run --drop-in` and under torchrun.

python -m benchmarks.drop_in [--kills 3] [--only torch]
"""

from __future__ import annotations

import argparse
import os
import re
import signal
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.recovery import spread
from tests.launch.support import start_drop_in
from tests.support.torchrun import Job, start_torchrun

RANKS = 2
IMPORTS = {"torch": "", "transformers": "from transformers import AutoConfig, GPT2LMHeadModel, Trainer"}
MARKS = {"top": "its first line", "joined": "the line after init_process_group", "stepped": "its first step"}
SCRIPT = """\
import os, time
def mark(name):
    count = os.environ["TORCHELASTIC_RESTART_COUNT"]
    os.write(1, f"{{name}} {{count}} {{os.getpid()}} {{time.monotonic()}}\\n".encode())
mark("top")
import torch
import torch.distributed as dist
{imports}
dist.init_process_group("gloo")
mark("joined")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(10**9):
    model(torch.ones(8, 64)).sum().backward()
    optimizer.step()
    if step == 0:
        mark("stepped")
    time.sleep(0.01)
"""
# Otherwise torchrun's restarted workers read each other's old addresses from its store, and often fail to connect.
FRESH_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def await_mark(job: Job, name: str, count: int) -> list[tuple[str, str]]:
    """Each rank's pid and time at a mark of one start."""

    def find() -> list[tuple[str, str]]:
        found = re.findall(rf"{name} {count} (\d+) ([\d.]+)\n", job.output)
        return found if len(found) == RANKS else []

    return job.until(find, timeout=120)


def measure(job: Job, kills: int) -> list[dict[str, float]]:
    """The seconds until the last rank is at each mark: from the launch, and then from each kill."""
    began = time.monotonic()
    starts = []
    for count in range(kills + 1):
        marks = {name: await_mark(job, name, count) for name in MARKS}
        starts.append({name: max(float(at) for _, at in found) - began for name, found in marks.items()})
        if count < kills:
            time.sleep(1.5)
            began = time.monotonic()
            os.kill(int(marks["top"][count % RANKS][0]), signal.SIGKILL)
    return starts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--only", choices=IMPORTS)
    args = parser.parse_args()
    for library in [args.only] if args.only else IMPORTS:
        with tempfile.TemporaryDirectory() as folder:
            script = Path(folder, "train.py")
            script.write_text(SCRIPT.format(imports=IMPORTS[library]))
            with start_drop_in(script, nproc=RANKS, max_restarts=args.kills) as job:
                ours = measure(job, args.kills)
            with start_torchrun(script, nproc=RANKS, max_restarts=args.kills, env=FRESH_STORE) as job:
                stock = measure(job, args.kills)
        print(f"{f'A script that imports {library}, median (range)':52}{'--drop-in':22}{'torchrun':22}ratio")
        for name, place in MARKS.items():
            warm = [start[name] for start in ours[1:]]
            cold = [start[name] for start in stock[1:]]
            ratio = statistics.median(warm) / statistics.median(cold)
            print(f"  SIGKILL to {place:39}{spread(warm):22}{spread(cold):22}{ratio:.2f}")
        first = [f"{starts[0]['stepped']:.1f} s" for starts in (ours, stock)]
        print(f"  {'the launch to its first step':50}{first[0]:22}{first[1]}")


if __name__ == "__main__":
    main()
