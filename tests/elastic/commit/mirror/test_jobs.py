"""An FSDP2 job under plain torchrun, on hosts that are network namespaces, which loses one behind a slow link."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import dualplane as dp
from tests.launch.support import Journal
from tests.support.hosts import Network
from tests.support.torchrun import TORCHRUN, kill_all

TABLE = 6 << 20  # Elements that are committed but never sent in a step, so that the copy takes longer than one.


def train(ctx, journal):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, zeros

    mesh = init_device_mesh("cpu", (ctx.world_size,))
    model = fully_shard(nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1)), mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    table = zeros(TABLE, device_mesh=mesh, placements=[Shard(0)])
    state = dp.State(ctx, {"model": model, "optimizer": optimizer, "table": table})

    def note(**more):
        tensors = [*model.parameters(), *(own["exp_avg"] for own in optimizer.state.values())]
        values = torch.cat([one.full_tensor().flatten() for one in tensors]).tolist()
        if ctx.rank == 0:
            journal.write(size=ctx.world_size, values=values, **more)

    report = state.sync()
    assert table.to_local().eq(state.commits).all()
    note(resumed=report.commits, source=report.source)
    is_last_start = ctx.broadcast(bool(journal.read(lost=True)))
    while not is_last_start or state.commits < report.commits + 2:
        model(torch.randn(3, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        table.to_local().add_(1)
        note(commit=state.commits + 1)
        state.commit()


def _lag_on(host):
    command = host.command([sys.executable, "-m", "dualplane", "status", "--json"])
    [job] = json.loads(subprocess.run(command, capture_output=True, timeout=60).stdout)["jobs"]
    return max(row.get("shard_lag") or 0 for row in job["ranks"])


@pytest.mark.long
@pytest.mark.netns
@pytest.mark.timeout(300)
def test_it_resumes_from_the_last_copy_with_no_disk(tmp_path):
    journal = Journal(tmp_path)
    with Network(2) as net:

        def start(index, ranks):
            meeting = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=5"
            flags = ["--nnodes=1:2", "--rdzv-backend=c10d", "--rdzv-endpoint=host0:29400", f"--rdzv-conf={meeting}"]
            flags += [f"--nproc-per-node={ranks}", "--max-restarts=5"]
            return net[index].start([*TORCHRUN, *flags, "-m", __name__, tmp_path])

        def last_commit():
            return max((entry["commit"] for entry in journal.read(commit=..., size=3)), default=0)

        with start(0, 2) as survivor, start(1, 1):
            survivor.until(lambda: (last := last_commit()) > 5 and last - _lag_on(net[0]) > 2, timeout=150)
            net.throttle(1, "4mbit")  # Its 8 MB of shards now take 16 s.
            throttled = last_commit()
            survivor.until(lambda: last_commit() > throttled + 8 and _lag_on(net[0]) >= 5)
            journal.write(lost=True)
            kill_all(net[1].pids)
            for folder in net[1].shm.glob("dualplane-*"):
                shutil.rmtree(folder)
            code, output = survivor.wait(120)
            assert code == 0, output

    resumed = journal.read(resumed=...)[-1]
    assert (resumed["size"], resumed["source"]) == (2, "memory"), output
    assert 0 < resumed["resumed"] < last_commit() - 2
    assert resumed["values"] == journal.read(commit=resumed["resumed"])[-1]["values"]
    assert f"Going back to commit {resumed['resumed']}: shards of commit" in output


if __name__ == "__main__":
    with dp.CommContext(device="cpu") as context:
        train(context, Journal(Path(sys.argv[1])))
