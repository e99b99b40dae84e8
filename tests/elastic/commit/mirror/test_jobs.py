"""An FSDP2 job on hosts that are network namespaces, which loses one behind a slow link."""

import os

import pytest
import torch
from torch import nn

import dualplane as dp
from dualplane.testing._processes import run_ranks
from tests.elastic.support import logged
from tests.support.hosts import Network

TABLE = 6 << 20  # Elements that are committed but never sent in a step, so that the copy takes longer than one.


def build(wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1)).double())
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def step(model, optimizer, number, rank=0, size=1):
    batch = torch.randn(6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(number))
    model(batch[rank::size]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def train(hosts, launch, last):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, init_device_mesh, zeros

    hosts[int(os.environ["RANK"])].enter()
    os.environ.update(MASTER_ADDR=hosts[0].address, TORCHELASTIC_USE_AGENT_STORE="False", DUALPLANE_LAUNCH=launch)
    with dp.CommContext(device="cpu") as ctx, logged() as log:
        mesh = init_device_mesh("cpu", (ctx.world_size,))
        model, optimizer = build(lambda model: fully_shard(model, mesh=mesh))
        table = zeros(TABLE, device_mesh=mesh, placements=[Shard(0)])
        state = dp.State(ctx, {"model": model, "optimizer": optimizer, "table": table})
        report = state.sync()
        assert table.to_local().eq(state.commits).all()
        while state.commits < last:
            step(model, optimizer, state.commits, ctx.rank, ctx.world_size)
            table.to_local().add_(1)
            state.commit()
        mirror = state._runtime._committer.mirror
        if report.source == "fresh":
            mirror.catch_up()
        return report, mirror.lag(), log, [one.full_tensor().detach() for one in model.parameters()]


@pytest.mark.long
@pytest.mark.netns
def test_it_resumes_from_the_last_copy_with_no_disk_and_ends_as_one_process_does(cluster):
    with Network(2) as net:

        def run(places, last):
            outcomes = run_ranks(train, len(places), [net[place] for place in places], cluster.launch("a"), last)
            assert [one.error for one in outcomes] == [None] * len(places)
            return [one.result for one in outcomes]

        run([0, 0, 1], 3)
        net.throttle(1, "1mbit")  # Its 8 MB of shards now take a minute.
        assert run([0, 0, 1], 9)[2][1] == 6
        net.vanish(1)
        report, _, log, weights = run([0, 0], 12)[0]

    assert (report.source, report.commits) == ("memory", 3)
    assert "Going back to commit 3: shards of commit 9 were lost" in log[0]
    model, optimizer = build()
    for number in range(12):
        step(model, optimizer, number)
    torch.testing.assert_close(weights, list(model.parameters()), rtol=0, atol=1e-10)
