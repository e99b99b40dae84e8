"""A training script, whose options choose among the set-ups under test."""

import copy
import csv
import os
import random

import lightning as L
import numpy as np
import torch
import torchmetrics
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import CombinedLoader, rank_zero_only
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import dualplane as dp
from tests.integrations.support import note, point

SAMPLES = 44


class Points(torch.utils.data.Dataset):
    """Each sample has its number, and is augmented from the global generators."""

    def __init__(self, count=SAMPLES, noise=0.1):
        self.rows = torch.randn(count, 6, generator=torch.Generator().manual_seed(count))
        self.noise = noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return index, row + self.noise * random.random() * torch.randn(6), int(row[0] > 0)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count=21):
        self.count = count

    def __iter__(self):
        points = Points(self.count)
        worker = torch.utils.data.get_worker_info()
        order = list(range(self.count))[worker.id :: worker.num_workers] if worker else list(range(self.count))
        random.shuffle(order)
        return map(points.__getitem__, order)


class Growing(L.LightningDataModule):
    """Each of its loaders has more samples than the last, which it draws."""

    def __init__(self):
        super().__init__()
        self.loads = 0

    def train_dataloader(self):
        self.loads += 1
        chosen = torch.randperm(SAMPLES)[: 12 + 4 * self.loads + 4 * self.trainer.current_epoch].tolist()
        return DataLoader(torch.utils.data.Subset(Points(), chosen), 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Points(6 + 2 * self.trainer.current_epoch), 2)


class Splitting(L.LightningDataModule):
    def setup(self, stage):
        self.parts = torch.utils.data.random_split(Points(noise=0.0), [36, 8])

    def train_dataloader(self):
        return DataLoader(self.parts[0], 3, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 2)


class Classifier(L.LightningModule):
    def __init__(self, schedule="step", dropout=0.2, lora=False, lists_samples=False):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 2))
        if lora:
            import peft

            self.net = peft.get_peft_model(self.net, peft.LoraConfig(r=2, target_modules=["0", "3"]))
        self.accuracy = torchmetrics.classification.MulticlassAccuracy(2, average="micro")
        self.seen = torchmetrics.SumMetric()
        self.val_accuracy = torchmetrics.classification.BinaryAUROC()
        self.outputs = []
        self.epochs = 0

    def on_train_epoch_start(self):
        self.epochs += 1

    def training_step(self, batch, batch_idx):
        parts = [part for part in batch.values() if part is not None] if isinstance(batch, dict) else [batch]
        numbers, inputs, labels = map(torch.cat, zip(*parts, strict=True))
        if self.hparams.lists_samples:
            note("samples", self.current_epoch, self.global_step + 1, self.all_gather(numbers).flatten().tolist())
        logits = self.net(inputs)
        loss = nn.functional.cross_entropy(logits, labels)
        self.accuracy(logits, labels)
        self.seen.update(len(labels))
        self.outputs.append(loss.detach())
        self.log("loss", loss, on_epoch=True, prog_bar=True, sync_dist=True, batch_size=len(labels))
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("count", float(len(labels)), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)
        self.log_dict({"accuracy": self.accuracy, "seen": self.seen}, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.log("median", torch.stack(self.outputs).median())
        self.outputs.clear()

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[1])
        self.val_accuracy.update(logits.float().softmax(1)[:, 1], batch[2])
        self.log("val_loss", nn.functional.cross_entropy(logits, batch[2]), on_step=True, on_epoch=True, sync_dist=True)
        self.log("val_accuracy", self.val_accuracy)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", nn.functional.cross_entropy(self.net(batch[1]), batch[2]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([one for one in self.parameters() if one.requires_grad], 0.02)
        match self.hparams.schedule:
            case "step":
                config = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.95), "interval": "step"}
            case "every other step":
                config = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step", "frequency": 4}
            case "epoch":
                config = {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.5)}
            case "plateau":
                scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
                config = {"scheduler": scheduler, "monitor": "val_loss"}
            case "cycle":
                scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, self.trainer.estimated_stepping_batches)
                config = {"scheduler": scheduler, "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": config}


class Sharded(Classifier):
    def configure_optimizers(self):
        assert all(isinstance(one, DTensor) for one in self.parameters())
        return super().configure_optimizers()

    def configure_model(self):
        if not isinstance(self.net[0].weight, DTensor):
            for part in (self.net[0], self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])


class Manual(Classifier):
    """Each layer has an optimizer of its own, and the second one's adds up two batches."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        first, second = self.optimizers()
        first.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        first.step()
        if batch_idx % 2:
            second.step()
            second.zero_grad()
            self.lr_schedulers().step()

    def configure_optimizers(self):
        second = torch.optim.SGD(self.net[3].parameters(), 0.1, 0.9)
        return [torch.optim.Adam(self.net[0].parameters(), 0.02), second], [lr_scheduler.ExponentialLR(second, 0.9)]


class Fetching(Classifier):
    """It takes its batches from the loader itself, and leaves every other one out."""

    def training_step(self, dataloader_iter):
        next(dataloader_iter)
        batch = next(dataloader_iter)[0]
        loss = nn.functional.cross_entropy(self.net(batch[1]), batch[2])
        self.outputs.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.log("median", torch.stack(self.outputs).median(), batch_size=1)


class Uneven(Classifier):
    """Its metric gets better on rank 0 alone."""

    def on_validation_epoch_end(self):
        self.log("own", 0.0 if self.global_rank else -float(self.global_step))


class Normalized(Classifier):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(16))


class NoteLogger(Logger):
    name = "notes"
    version = 0

    def log_hyperparams(self, *_):
        pass

    @rank_zero_only
    def log_metrics(self, metrics, step=None):
        note("log", step, metrics)


class AfterLog(NoteLogger):
    def log_metrics(self, metrics, step=None):
        point(f"log {step}")


class Watcher(L.Callback):
    """It keeps a log outside the process, and has the points at which the job can be killed."""

    def on_train_start(self, trainer, module):
        for logger in trainer.loggers[:1]:
            logger.log_metrics({"started": 1.0}, 0)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        point(f"{'substep' if batch_idx % trainer.accumulate_grad_batches else 'begin'} {trainer.global_step + 1}")

    def on_before_optimizer_step(self, trainer, module, optimizer):
        note("step", trainer.global_step + 1, optimizer.param_groups[0]["lr"])

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        point(f"end {trainer.global_step}")

    def on_validation_batch_end(self, trainer, *_):
        point(f"validation {trainer.global_step}")

    def on_train_epoch_end(self, trainer, module):
        point(f"epoch {trainer.global_step}")

    def on_train_end(self, trainer, module):
        for logger in trainer.loggers[:1]:
            logger.log_metrics({"ended": 1.0}, trainer.global_step)
        point("train end")


class Saving(ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        point(f"saving {trainer.global_step}")
        super()._save_checkpoint(trainer, filepath)
        point(f"saved {trainer.global_step}")


class Remembering(L.Callback):
    """State of every kind, and no code to save it."""

    def __init__(self):
        self.losses = []
        self.epochs = 0

    def on_fit_start(self, trainer, module):
        self.noise = random.Random(0)

    def on_train_epoch_start(self, trainer, module):
        self.epochs += 1

    def on_train_batch_end(self, trainer, module, *_):
        self.losses.append(trainer.callback_metrics["loss"].item() * self.noise.random())
        trainer.batches += 1
        trainer.gradient_clip_val = 10 / trainer.batches
        trainer.callback_metrics.setdefault("first", np.complex64(trainer.batches))


class Counting(L.Trainer):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.batches = 0


class Pausing(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 3


def stop_early():
    return L.pytorch.callbacks.EarlyStopping("val_loss", min_delta=100, patience=1)


class Thawing(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


def make_loaders(data, batch_size, noise, options):
    points = Points(noise=noise)
    workers = {name: value for name, value in options.items() if "workers" in name}
    loaders = {"val_dataloaders": DataLoader(Points(10, noise), 2, **workers)}
    match data.split():
        case ["module"]:
            return {"datamodule": Growing()}
        case ["split"]:
            return {"datamodule": Splitting()}
        case ["points"]:
            loader = DataLoader(points, batch_size, shuffle=True, **options)
        case ["seeded"]:
            loader = DataLoader(points, batch_size, shuffle=True, generator=torch.Generator().manual_seed(1))
        case ["weighted"]:
            loader = DataLoader(points, batch_size, sampler=WeightedRandomSampler(range(1, SAMPLES + 1), SAMPLES))
        case ["stream"]:
            loader = DataLoader(Stream(), batch_size, **options)
        case ["stateful"]:
            loader = StatefulDataLoader(points, batch_size, shuffle=True)
        case ["elastic"]:
            loader = dp.ElasticLoader(dp.CommContext(), Points(48, noise), global_batch_size=6)
        case ["loaders", mode]:
            loader = CombinedLoader({"a": DataLoader(points, 2), "b": DataLoader(Points(14), 2, shuffle=True)}, mode)
        case ["streams", mode]:
            loader = CombinedLoader({"a": DataLoader(Stream(), 2), "b": DataLoader(Stream(8), 2)}, mode)
    return loaders | {"train_dataloaders": loader}


def make_trainer(folder, *, callbacks=(), scaled=False, sharded=False, **arguments):
    size = int(os.environ.get("WORLD_SIZE", 1))
    rank_zero_only.rank = int(os.environ["RANK"])  # Lightning reads it when it is imported, which was before the fork.
    defaults = {
        "accelerator": "cpu",
        "devices": size,
        "strategy": ModelParallelStrategy(size, 1) if sharded else "auto",
        "plugins": MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", growth_interval=2)) if scaled else None,
        "default_root_dir": folder,
        "logger": [CSVLogger(folder), NoteLogger(), AfterLog()],
        "log_every_n_steps": 1,
        "max_epochs": 2,
        "accumulate_grad_batches": 2,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    callbacks = [one() if callable(one) else copy.deepcopy(one) for one in callbacks]
    return Counting(callbacks=[Watcher(), *callbacks], **defaults | arguments)


def weights_of(model):
    return {key: one.full_tensor() if isinstance(one, DTensor) else one for key, one in model.state_dict().items()}


def train(folder, *, elastic=None, cls=Classifier, model=None, data="points", batch_size=2, noise=0.1, **options):
    """`elastic` has the options of `make_elastic`. Without it, the run is a stock one."""
    loaders = make_loaders(data, batch_size, noise, options.pop("loader", {}))
    resume = options.pop("resume", None)
    tests = options.pop("tests", False)
    L.seed_everything(0, workers=True, verbose=False)
    module = cls(**model or {})
    trainer = make_trainer(folder, sharded=cls is Sharded, **options)
    if elastic is not None:
        checkpoints = dp.Checkpoints(folder / "commits") if elastic.get("checkpoints") else None
        assert dp.make_elastic(trainer, **elastic | {"checkpoints": checkpoints}) is trainer
    trainer.fit(module, **loaders, ckpt_path=resume)
    point("after fit")
    best = trainer.checkpoint_callback
    memory = next((one for one in trainer.callbacks if isinstance(one, Remembering)), None)
    results = {
        "weights": copy.deepcopy(weights_of(module)),
        "metrics": {name: value.item() for name, value in trainer.callback_metrics.items()},
        "progress": (trainer.global_step, trainer.current_epoch, module.epochs),
        "best": best and (os.path.relpath(best.best_model_path or folder, folder), float(best.best_model_score or 0)),
        "memory": memory and (memory.losses, memory.epochs, trainer.batches),
        "generators": (torch.rand(1).item(), random.random()),
    }
    if tests:
        results["tests"] = trainer.test(dataloaders=DataLoader(Points(8), 2), ckpt_path="best", verbose=False)
        results["validations"] = trainer.validate(module, loaders["val_dataloaders"], verbose=False)
    return results


def files_of(folder):
    """Those of the CSVLogger and ModelCheckpoint, and the rows of the first."""
    names = sorted(str(path.relative_to(folder)) for path in folder.glob("lightning_logs/**/*"))
    return names, [list(csv.DictReader(path.read_text().splitlines())) for path in sorted(folder.rglob("metrics.csv"))]
