"""Train on two workers under torchrun, kill one in the middle of an epoch, and watch the job go on.

Arguments go to main.py.
"""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def watch_and_kill(lines: Iterable[str]) -> float | None:
    """Echo the job's output, and kill rank 1 at the first progress line of epoch 2. Return the time to recover."""
    pids, killed_at, recovery = [], None, None
    for line in lines:
        print(line, end="", flush=True)
        if started := re.search(r"worker pids (\[.*\])", line):
            pids = json.loads(started[1])
            if killed_at and not recovery:
                recovery = time.monotonic() - killed_at
                print(f">>> back at work {recovery:.1f} s after the kill", flush=True)
        elif re.search(r"epoch 2/\d+ step", line) and not killed_at:
            print(f">>> kill -9 {pids[1]} (rank 1)", flush=True)
            os.kill(pids[1], signal.SIGKILL)
            killed_at = time.monotonic()
    return recovery


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with tempfile.TemporaryDirectory(prefix="dualplane-demo-") as scratch:
        script = [Path(__file__).with_name("main.py"), "--checkpoint-dir", scratch, *sys.argv[1:]]
        command = [*TORCHRUN, "--nproc-per-node=2", f"--log-dir={scratch}/torchrun", *script]
        threads = {"OMP_NUM_THREADS": str(max(1, min(4, len(os.sched_getaffinity(0)) // 2)))}
        print(">>> torchrun --standalone --nproc-per-node=2 main.py", *sys.argv[1:], flush=True)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=threads | dict(os.environ)) as job:
            try:
                recovery = watch_and_kill(job.stdout)
            except BaseException:
                job.terminate()
                job.communicate()
                raise
        if job.returncode or recovery is None:
            sys.exit(f">>> the demo failed: {'the job failed' if job.returncode else 'no worker was replaced'}")
        last = json.loads(Path(scratch, "metrics.jsonl").read_text().splitlines()[-1])
        print(f">>> final accuracy {last['top1']:.2f}% after {last['epoch']} epochs and one killed worker")


if __name__ == "__main__":
    main()
