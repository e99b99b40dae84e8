"""Real agents join and leave a job, each on a host with its own memory and checkpoint directory."""

import itertools
import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
import torch

import dualplane as dp
from tests.launch.support import Journal, skip_warm_imports
from tests.support.hosts import Network

pytestmark = pytest.mark.long

SAMPLES, BATCH = 50, 6


def train(ctx, journal):
    host = socket.gethostname()
    loader = dp.ElasticLoader(ctx, torch.arange(SAMPLES), global_batch_size=BATCH)
    items = {"loader": loader, "seen": torch.zeros(SAMPLES, dtype=torch.int64), "step": 0}
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints(journal.directory / host, every=10_000))
    source = state.sync().source
    journal.write(host=host, rank=ctx.rank, size=ctx.world_size, source=source, resumed=state.step)
    while not ctx.broadcast((journal.directory / "stop").exists()):
        for _ in loader:
            state.seen += ctx.all_reduce(torch.bincount(torch.tensor(loader.indices).long(), minlength=SAMPLES))
            state.step += 1
            if ctx.rank == 0:
                journal.write(step=state.step, size=ctx.world_size)
            state.commit()
            time.sleep(0.02)
    journal.write(host=host, epochs=loader.epoch, seen=state.seen.tolist())


@pytest.mark.netns
@pytest.mark.timeout(240)
def test_hosts_join_fail_and_vanish(journal):
    with Network(3) as net:

        def start(index):
            flags = ["--nnodes=1:3", "--rdzv-endpoint=host1:29400", "--rdzv-conf=last_call_timeout=1"]
            return net[index].start(
                [sys.executable, "-m", "dualplane", "run", *flags, "-m", __name__, journal.directory]
            )

        def await_steps(size):
            done = len(journal.read(step=..., size=size))
            first.until(lambda: len(journal.read(step=..., size=size)) >= done + 5, timeout=90)

        with start(1) as first:
            await_steps(size=1)
            with start(0), start(2):
                await_steps(size=3)
                welcome = journal.read(host="host0")[0]
                assert (welcome["rank"], welcome["source"]) == (0, "peer") and welcome["resumed"] >= 4

                starts = len(journal.read(resumed=...))
                os.kill(journal.read(host="host2")[-1]["pid"], signal.SIGKILL)
                first.until(lambda: len(journal.read(resumed=...)) == starts + 3)
                await_steps(size=3)

                net.vanish(0)
                await_steps(size=2)
                (journal.directory / "stop").touch()
                code, output = first.wait()
                assert code == 0, output
                assert list(net[1].shm.iterdir()) == []

    steps = [entry["step"] for entry in journal.read(step=...)]
    assert all(later - earlier in (0, 1) for earlier, later in itertools.pairwise(steps))
    endings = journal.read(epochs=...)
    assert sorted(ending["host"] for ending in endings) == ["host1", "host2"]
    assert all(ending["seen"] == [ending["epochs"]] * SAMPLES for ending in endings)


if __name__ == "__main__":
    skip_warm_imports()
    dp.run_elastic(train, Journal(Path(sys.argv[1])))
