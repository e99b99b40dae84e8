"""A training job. Under torchrun: job.py OUTPUT [COMMIT AFTER WHICH RANK 1 IS KILLED]..."""

import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn

import dualplane as dp
from dualplane.system import lifetime


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        x = torch.arange(4, dtype=torch.float64).add(index).sin()
        return x + 0.1 * torch.randn(4, dtype=torch.float64), x.sum().view(1)


def train(ctx, directory, *, noisy, after_commit=lambda state: False):
    """Train for three epochs, or until `after_commit` says to stop."""
    torch.manual_seed(ctx.rank)
    middle = [nn.BatchNorm1d(8), nn.Dropout(0.2)] if noisy else []
    model = dp.DDP(ctx, nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 1)).double())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = dp.ElasticLoader(ctx, Points(), global_batch_size=6)
    items = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader, "seen": []}
    state = dp.State(ctx, items, checkpoints=directory and dp.Checkpoints(directory))
    report = state.sync()
    while loader.epoch < 3:
        for x, y in loader:
            optimizer.zero_grad()
            (nn.functional.mse_loss(model(x), y) * loader.weight).backward()
            optimizer.step()
            state.seen += [(loader.epoch, index) for share in ctx.all_gather(loader.indices) for index in share]
            state.commit()
            if after_commit(state):
                return None
        scheduler.step()
        state.commit()
    return {
        "resumed": (report.source, report.commits),
        "seen": state.seen,
        "model": model.module.state_dict(),
        "rate": scheduler.get_last_lr(),
    }


def main(output, kills):
    """Attempt k ends with a SIGKILL of rank 1 after commit `kills[k]`."""
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])

    def after_commit(state):
        if ctx.rank == 1 and [state.commits] == kills[attempt : attempt + 1]:
            os.kill(os.getpid(), signal.SIGKILL)

    with dp.CommContext(device="cpu") as ctx:
        result = train(ctx, None, noisy=True, after_commit=after_commit)
        if ctx.rank == 0:
            torch.save({**result, "memory": str(lifetime.folder_of(lifetime.current_launch()))}, output)


if __name__ == "__main__":
    main(Path(sys.argv[1]), [int(step) for step in sys.argv[2:]])
