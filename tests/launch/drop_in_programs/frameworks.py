"""Train a tiny model with a framework, which makes the process group itself, and save the weights."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

TOKENS = torch.randint(32, (32, 8), generator=torch.Generator().manual_seed(0))


def hugging_face(folder):
    """The Trainer, and then a loop of Accelerate's."""
    from accelerate import Accelerator
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    def build():
        torch.manual_seed(0)
        sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
        return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))

    samples = [{"input_ids": row, "labels": row} for row in TOKENS]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    arguments = TrainingArguments(folder, **options, use_cpu=True, ddp_backend="gloo", report_to=[], disable_tqdm=True)
    trained = build()
    Trainer(trained, arguments, train_dataset=samples).train()

    accelerator = Accelerator(cpu=True)
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    wrapped, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(samples, 4))
    for batch in loader:
        loss = wrapped(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    return {
        "Trainer": trained.state_dict(),
        "Accelerate": model.state_dict(),
        "loss": accelerator.gather(loss.detach()),
    }


def lightning(folder):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))

        def training_step(self, batch):
            loss = self.layers(batch.float()).square().mean()
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    lightning.seed_everything(0)
    model = Model()
    options = {"max_epochs": 2, "logger": False, "enable_progress_bar": False, "default_root_dir": folder}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options)
    trainer.fit(model, torch.utils.data.DataLoader(TOKENS, 4))
    return {"weights": model.state_dict(), "loss": trainer.callback_metrics["loss"]}


if __name__ == "__main__":
    os.makedirs(sys.argv[2], exist_ok=True)
    results = globals()[sys.argv[1]](sys.argv[2])
    group = {"backend": str(dist.get_backend()), "home": type(dist.group.WORLD).__module__}
    torch.save((group, results), Path(sys.argv[2], f"{os.environ['RANK']}.pt"))
    dist.barrier()
    dist.destroy_process_group()
