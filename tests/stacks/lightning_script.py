"""Run by torchrun: a context that is open during the first of two epochs of a Lightning job."""

import time

import lightning
import torch
import torch.distributed as dist

import dualplane as dp


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(1, 1)
        self.ctx, self.seen = None, []

    def on_train_start(self):
        self.theirs = dist.group.WORLD
        self.ctx = dp.CommContext(device=self.device)
        assert (self.ctx.rank, self.ctx.world_size) == (self.global_rank, 2)

    def training_step(self, batch, index):
        if self.current_epoch == 0:
            self.seen += [int(x) for theirs in self.ctx.all_gather(batch) for x in theirs]
        return self.linear(batch).square().mean()

    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.ctx.close()
        assert dist.group.WORLD is self.theirs
        first, second = self.all_gather(self.linear.weight)
        assert torch.equal(first, second)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def main():
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
    model = Model()
    trainer.fit(model, torch.utils.data.DataLoader(torch.arange(8.0).view(8, 1), batch_size=2))
    assert (sorted(model.seen), trainer.global_step) == (list(range(8)), 4)
    print(f"rank {trainer.global_rank} is done")


if __name__ == "__main__":
    main()
    time.sleep(0.3)  # the framework's gloo threads need the GIL to free their last tensors, and abort at shutdown
