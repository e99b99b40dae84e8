"""The recipe of docs/items.md for a StatefulDataLoader that shuffles."""

import pytest
import torch
from torch.utils.data import DistributedSampler

import dualplane as dp

pytestmark = pytest.mark.long


def _train(ctx, directory, workers, stop_at_commit=False):
    """Three epochs, or as far as the next commit."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    dataset = torch.arange(10)
    sampler = DistributedSampler(dataset, ctx.world_size, ctx.rank, shuffle=True)
    loader = StatefulDataLoader(dataset, 2, sampler=sampler, generator=torch.Generator(), num_workers=workers)
    items = {"loader": dp.PerRank(loader, on_resize="error"), "epoch": 0, "seen": dp.PerRank([])}
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints(directory))
    state.sync()
    while state.epoch < 3:
        sampler.set_epoch(state.epoch)
        for batch in loader:
            state.seen.append((batch.tolist(), torch.rand(()).item()))
            state.commit()
            if stop_at_commit:
                return None
        state.epoch += 1
        state.commit()
        if stop_at_commit:
            return None
    return state.seen


def _resume_at_every_commit(ctx, directory, workers):
    def run(name, stop_at_commit):
        torch.manual_seed(0)
        with ctx.split(0) as own:
            return _train(own, directory / name, workers, stop_at_commit)

    undisturbed = run("undisturbed", False)
    assert len({str([batch for batch, _ in undisturbed[at : at + 3]]) for at in (0, 3, 6)}) == 3
    assert [run("resumed", True) for _ in range(13)] == [None] * 12 + [undisturbed]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_shuffled_order_is_the_undisturbed_one(workers, tmp_path):
    pytest.importorskip("torchdata")
    dp.testing.spawn(_resume_at_every_commit, 2, tmp_path, workers, device="cpu")
