"""Run by torchrun: Lightning reaches the same weights with a dp.DDP as with torch's, by either kind of optimization."""

import time

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy

import dualplane as dp


class Strategy(DDPStrategy):
    def _setup_model(self, model):
        self.ctx = dp.CommContext(device="cpu")
        return dp.DDP(self.ctx, model)

    def teardown(self):
        super().teardown()
        self.ctx.close()


class Model(lightning.LightningModule):
    def __init__(self, is_automatic):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(1, 1)
        self.automatic_optimization = is_automatic

    def training_step(self, batch, index):
        loss = self.linear(batch).square().mean()
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        return None

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


def train(strategy, is_automatic):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options = {"max_epochs": 2, "accumulate_grad_batches": 2 if is_automatic else 1, **quiet}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, **options)
    model = Model(is_automatic)
    trainer.fit(model, torch.utils.data.DataLoader(torch.arange(16.0).view(16, 1), batch_size=2))
    return model.state_dict()


if __name__ == "__main__":
    for is_automatic in (True, False):
        torch.testing.assert_close(train(Strategy(), is_automatic), train(DDPStrategy(), is_automatic))
    time.sleep(0.3)  # the framework's gloo threads need the GIL to free their last tensors, and abort at shutdown
