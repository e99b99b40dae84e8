"""A job on hosts that come and go: its script, the hosts that run it, and what its journal must show afterwards.

    python -m tests.support.cluster FOLDER [OPTION ...]    # the script

Each step adds its samples to a count that every rank has, and to one that is sharded, so a repeated or lost step and a
lost or stale shard all show at the end.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import os
import random
import re
import secrets
import signal
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

import dualplane as dp
from tests.launch.support import Journal, skip_warm_imports
from tests.support.hosts import Network
from tests.support.torchrun import ROOT, TORCHRUN, Job, kill_all, signal_all

if "sharded" in sys.argv:  # It takes seconds.
    from torch.distributed.tensor import Shard, init_device_mesh, zeros

SAMPLES, BATCH = 50, 6
# The manual's own line, which also says when its store has been made. It listens before that, and can still fail.
[SERVE] = set(re.findall(r"import signal, torch.*signal.pause\(\)", (ROOT / "docs/launch.md").read_text()))
SERVE = SERVE.replace("signal.pause()", "print('serving'); signal.pause()")


def train(ctx, journal, options):
    host = socket.gethostname()
    group = ctx.broadcast(secrets.token_hex(4))
    loader = dp.ElasticLoader(ctx, torch.arange(SAMPLES), global_batch_size=BATCH)
    items = {"loader": loader, "seen": torch.zeros(SAMPLES, dtype=torch.int64), "step": 0}
    if "sharded" in options:
        items["shards"] = zeros(SAMPLES, device_mesh=init_device_mesh("cpu", (ctx.world_size,)), placements=[Shard(0)])
    if "optimizer" in options:
        items["model"] = model = torch.nn.Linear(256, 256)
        items["optimizer"] = torch.optim.Adam(model.parameters())
    folder = journal.directory / ("checkpoints" if "shared-disk" in options else host)
    _note_writes(journal, str(folder), group)
    checkpoints = None if "no-disk" in options else dp.Checkpoints(folder, every=20)
    state = dp.State(ctx, items, checkpoints=checkpoints, replicate_shards="no-mirror" not in options)
    source = state.sync().source
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    place = {"host": host, "rank": ctx.rank, "size": ctx.world_size, "group": group}
    journal.write(**place, source=source, resumed=state.step, restarts=restarts, script=os.environ["SCRIPT_PID"])
    while not ctx.broadcast((journal.directory / "stop").exists()):
        for _ in loader:
            if (journal.directory / f"{host} is faulty").exists():
                raise RuntimeError("the GPU has fallen off the bus")
            counts = ctx.all_reduce(torch.bincount(torch.tensor(loader.indices).long(), minlength=SAMPLES))
            state.seen += counts
            if "sharded" in options:
                state.shards.to_local().add_(counts.chunk(ctx.world_size)[ctx.rank])
            state.step += 1
            if ctx.rank == 0:
                journal.write(**place, step=state.step)
            state.commit()
            time.sleep(0.02)
    shards = torch.cat(ctx.all_gather(state.shards.to_local())) if "sharded" in options else state.seen
    journal.write(**place, epochs=loader.epoch, seen=state.seen.tolist(), shards=shards.tolist())


def _note_writes(journal, folder, group):
    def audit(event, arguments):
        is_change = event in ("os.remove", "os.rename") or (
            event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        )
        if is_change and str(arguments[0]).startswith(folder) and "commit-" in str(arguments[0]):
            journal.write(wrote=group)

    sys.addaudithook(audit)


class Cluster(contextlib.ExitStack):
    """Hosts 1 to `count`, which can run the script, and host 0, which only serves the rendezvous unless it `trains`."""

    def __init__(
        self,
        folder: Path,
        count: int,
        flags: Sequence[str],
        options: Sequence[str] = (),
        *,
        env: dict[str, str] | None = None,
        launcher: Sequence[str] = (sys.executable, "-m", "dualplane", "run"),
        trains: bool = False,
        delay_ms: float = 0,
    ) -> None:
        super().__init__()
        self.journal = Journal(folder)
        self.net = self.enter_context(Network(count + 1, delay_ms=delay_ms))
        self.jobs: dict[int, Job] = {}
        self._env = env
        self._bytes_read = 0
        self._hosts_of = collections.defaultdict(set)  # by group
        self._steps_of = collections.Counter()
        self._store: Job | None = None
        self._command = [*launcher, "--rdzv-endpoint=host0:29400", *flags, "-m", __spec__.name, folder, *options]
        if not trains:
            self._store = self.enter_context(self.net[0].start([sys.executable, "-c", SERVE]))

    def start(self, *hosts: int) -> None:
        for host in hosts:
            self.net.restore(host)
            self.jobs[host] = self.enter_context(self.net[host].start(self._command, env=self._env))

    def terminate(self, host: int, *, everything: bool = False) -> None:
        """SIGTERM to its agent, as from Kubernetes, or to `everything` on it, as from SLURM or at a shutdown."""
        signal_all(self.net[host].pids() if everything else [self.jobs[host].pid], signal.SIGTERM)

    def kill(self, host: int) -> None:
        """Kill every process of a host and wipe its memory. Unlike `net.vanish`, its peers get resets."""
        signal_all(self.net[host].pids(), signal.SIGSTOP)
        kill_all(self.net[host].pids)
        for path in sorted(self.net[host].shm.rglob("*"), reverse=True):
            path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()

    def until(self, condition, timeout: float = 90):
        deadline = time.monotonic() + timeout
        while not (result := condition()):
            if time.monotonic() > deadline or all(job.poll() is not None for job in self.jobs.values()):
                outputs = "\n".join(f"--- host{host}\n{job.output[-6000:]}" for host, job in self.jobs.items())
                if self._store is not None:
                    outputs += f"\n--- the store, with exit code {self._store.poll()}\n{self._store.output[-6000:]}"
                raise TimeoutError(f"{outputs}\n{self.journal.read(resumed=...)[-8:]}")
            time.sleep(0.02)
        return result

    def members(self) -> set[int]:
        """The hosts of the newest group, once that has taken a few steps."""
        with contextlib.suppress(FileNotFoundError), open(self.journal.directory / "journal", "rb") as file:
            file.seek(self._bytes_read)  # It is polled, and the journal grows long.
            for line in file.read().split(b"\n")[:-1]:
                self._bytes_read += len(line) + 1
                entry = json.loads(line)
                if "resumed" in entry:
                    self._hosts_of[entry["group"]].add(int(entry["host"].removeprefix("host")))
                elif "step" in entry:
                    self._steps_of[entry["group"]] += 1
        newest = next(reversed(self._hosts_of), None)
        return set(self._hosts_of[newest]) if self._steps_of[newest] >= 4 else set()

    def await_members(self, *hosts: int, timeout: float = 90) -> None:
        self.until(lambda: self.members() == set(hosts), timeout)

    def last_start(self, host: int) -> dict:
        return self.journal.read(resumed=..., host=f"host{host}")[-1]

    def repeated_steps(self) -> int:
        steps = [entry["step"] for entry in self.journal.read(step=...)]
        return len(steps) - len(set(steps))

    def finish(self) -> None:
        """Let the job end, and check that it has used each sample once an epoch, with one group at a time."""
        assert self._store is None or "serving" in self._store.output
        (self.journal.directory / "stop").touch()
        endings = self.until(lambda: self.journal.read(epochs=...))
        assert self.jobs[int(endings[0]["host"].removeprefix("host"))].wait().returncode == 0
        for host, job in self.jobs.items():
            if job.poll() is None:
                code, output = job.wait()
                assert code in (0, 128 + signal.SIGTERM) or "is over" in output, output
                assert list(self.net[host].shm.iterdir()) == [], output
        for ending in endings:
            assert ending["seen"] == ending["shards"] == [ending["epochs"]] * SAMPLES, ending
        assert "fresh" not in [one["source"] for one in self.journal.read(resumed=..., rank=0)[1:]]
        acts = [entry.get("wrote") or entry["group"] for entry in self.journal.read() if {"wrote", "step"} & set(entry)]
        turns = collections.Counter(group for group, _ in itertools.groupby(acts))
        assert set(turns.values()) == {1}, f"two groups have trained or written at once: {turns.most_common(2)}"


def shake(cluster: Cluster, events: int, seed: int, most: int) -> collections.Counter:
    """Random joins, leaves, kills and partitions. A departure may hit a resize that is still under way."""
    draw = random.Random(seed)
    hosts = range(1, len(cluster.net))
    done = collections.Counter()
    up = set(cluster.jobs)

    def has_all():
        rested = [host for host in up if "stays out of the job" not in cluster.jobs[host].output]
        return len(cluster.members()) >= max(min(len(rested), most), 1)

    def settle():
        cluster.until(lambda: len(cluster.members() & up) == len(cluster.members()) > 0)

    while sum(done.values()) < events:
        down = [host for host in hosts if host not in up and not cluster.net[host].pids()]
        holders = cluster.members()
        victims = [host for host in sorted(up) if holders - {host}]
        if down and (not victims or (len(up) <= most and draw.random() < 0.5)):
            kind, host = "join", draw.choice(down)
            cluster.start(host)
            up.add(host)
            if draw.random() < 0.7:
                cluster.until(has_all)
            else:
                time.sleep(draw.uniform(0, 8))
        elif victims:
            host = draw.choice(victims)
            kind = draw.choice(["leave", "leave", "shutdown", "kill", "kill", "vanish", "partition"])
            up.remove(host)
            if kind in ("leave", "shutdown"):
                cluster.terminate(host, everything=kind == "shutdown")
            elif kind == "partition":
                cluster.net.partition([host], [other for other in (0, *hosts) if other != host])
            else:
                cluster.kill(host) if kind == "kill" else cluster.net.vanish(host)
            settle()
            if kind == "partition":
                cluster.net.heal()
                up.add(host)
        else:
            time.sleep(0.1)
            continue
        done[kind] += 1
        assert len(cluster.members()) <= most
    return done


def plain_torchrun() -> list[str]:
    """torchrun, with the settings that bring it nearest to `dualplane run`."""
    settings = "keep_alive_interval=1,keep_alive_max_attempt=5,last_call_timeout=3"
    variables = ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", "DUALPLANE_HOST_TIMEOUT=5"]
    return ["env", *variables, *TORCHRUN, "--rdzv-backend=c10d", "--max-restarts=20", f"--rdzv-conf={settings}"]


if __name__ == "__main__":
    journal, options = Journal(Path(sys.argv[1])), sys.argv[2:]
    os.environ["SCRIPT_PID"] = str(os.getppid() if "drop-in" in options else os.getpid())
    if "reads-size" in options:
        options.append(os.environ["WORLD_SIZE"])
    if "exits-at-sigterm" in options:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if "plain" in options or "drop-in" in options:
        with dp.CommContext() as ctx:
            train(ctx, journal, options)
    else:
        if not {"optimizer", "sharded"} & set(options):
            skip_warm_imports()
        dp.run_elastic(train, journal, options)
