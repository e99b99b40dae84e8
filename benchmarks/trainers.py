"""What `make_elastic` adds to a step of the Hugging Face Trainer and of Lightning, with a commit after every step.

    python benchmarks/trainers.py [--ranks 2] [--rounds 3]

Stock and elastic trainers take turns in the same processes. Its work lies between one optimizer step and the next
forward, so that stretch is timed by itself too: whole steps vary by more than it takes. The target is under 3% of the
small GPT-2's step. The exit status is 1 if it is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings
from typing import NamedTuple

import lightning
import peft
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

import dualplane as dp

BATCH = 8
WARM_UP = 4


class Workload(NamedTuple):
    name: str
    layers: int
    width: int
    length: int
    steps: int
    lora: bool = False
    has_callback: bool = False
    has_target: bool = True


WORKLOADS = [
    Workload("4 x 128, 1,024 tokens", 4, 128, 128, 14),
    Workload("the same, with LoRA", 4, 128, 128, 14, lora=True),
    Workload("the same, with a callback that has state", 4, 128, 128, 14, has_callback=True),
    Workload("2 x 64, 256 tokens", 2, 64, 32, 60, has_target=False),
]

stamps: list[float] = []  # When each step of the present run began,
ends: list[float] = []  # and when its optimizer was done.


class Timing(NamedTuple):
    step: float
    between: float  # On the rank that came last, since the others also wait for it.


class Clock(transformers.TrainerCallback):
    __module__ = "transformers.clock"  # So that it counts as one of the library's, which have no state.

    def on_step_begin(self, *args, **kwargs) -> None:
        stamps.append(time.perf_counter())


class Counter(transformers.TrainerCallback):
    steps = 0

    def on_step_end(self, *args, **kwargs) -> None:
        self.steps += 1


class BatchCounter(lightning.Callback):
    steps = 0

    def on_train_batch_end(self, *args) -> None:
        self.steps += 1


class Module(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        stamps.append(time.perf_counter())
        loss = self.model(**batch).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([one for one in self.parameters() if one.requires_grad])
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, 100)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def make_model(work: Workload) -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {"n_layer": work.layers, "n_embd": work.width, "n_positions": work.length, "n_head": 4, "vocab_size": 2048}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    return peft.get_peft_model(model, peft.LoraConfig(r=8, fan_in_fan_out=True)) if work.lora else model


def hugging_face(ctx: dp.CommContext, work: Workload, samples: list, folder: str):
    options = {"use_cpu": True, "ddp_backend": "gloo" if ctx.world_size > 1 else None, "disable_tqdm": True}
    options |= {"per_device_train_batch_size": BATCH, "max_steps": work.steps, "logging_steps": 10}
    arguments = transformers.TrainingArguments(folder, save_strategy="no", ddp_find_unused_parameters=False, **options)
    callbacks = [Clock(), *([Counter()] if work.has_callback else [])]
    trainer = transformers.Trainer(make_model(work), arguments, train_dataset=samples, callbacks=callbacks)
    return trainer, trainer.train


def in_lightning(ctx: dp.CommContext, work: Workload, samples: list, folder: str):
    options = {"accelerator": "cpu", "devices": ctx.world_size, "strategy": "ddp", "max_steps": work.steps}
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False)
    trainer = lightning.Trainer(**options, **quiet, callbacks=[BatchCounter()] if work.has_callback else [])
    loader = torch.utils.data.DataLoader(samples, BATCH, shuffle=True)
    return trainer, lambda: trainer.fit(Module(make_model(work)), loader)


def time_steps(ctx: dp.CommContext, make, work: Workload, folder: str, *, is_elastic: bool) -> Timing:
    rows = torch.randint(2048, (BATCH * work.steps * ctx.world_size, work.length), generator=torch.manual_seed(0))
    trainer, train = make(ctx, work, [{"input_ids": row, "labels": row} for row in rows], folder)
    if is_elastic:
        dp.make_elastic(trainer, checkpoints=dp.Checkpoints(folder))
    stamps.clear()
    ends.clear()
    with contextlib.redirect_stdout(io.StringIO()):
        train()
    steps = torch.tensor(stamps, dtype=torch.float64).diff()
    gaps = torch.tensor([begin - end for end, begin in zip(ends, stamps[1:], strict=False)])
    return Timing(*(ctx.all_reduce(one, op="min")[WARM_UP:].median().item() for one in (steps, gaps)))


def measure(ctx: dp.CommContext, rounds: int, root: str, only: str) -> bool:
    os.environ["TORCHELASTIC_RUN_ID"] = "benchmark"  # Lightning then takes the ranks as they are.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    register_optimizer_step_post_hook(lambda *_: ends.append(time.perf_counter()))
    folders = (f"{root}/{number}" for number in itertools.count())
    is_met = True
    for (name, make), work in itertools.product((("Trainer", hugging_face), ("Lightning", in_lightning)), WORKLOADS):
        if only not in f"{name} {work.name}":
            continue
        pairs = []
        for turn in range(rounds):
            order = (False, True) if turn % 2 else (True, False)
            times = {one: time_steps(ctx, make, work, next(folders), is_elastic=one) for one in order}
            pairs.append((times[False], times[True]))
        step = statistics.median(stock.step for stock, _ in pairs)
        added = statistics.median(elastic.between - stock.between for stock, elastic in pairs)
        whole = sorted(elastic.step / stock.step - 1 for stock, elastic in pairs)
        is_met &= added < 0.03 * step or not work.has_target
        if ctx.rank == 0:
            figures = f"step {step * 1e3:6.1f} ms  added {added * 1e3:4.1f} ms  {added / step:5.1%}"
            print(f"{name:10}{work.name:44}{figures}  whole steps {whole[0]:+.0%} to {whole[-1]:+.0%}", flush=True)
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the rows whose names have this text")
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as root:
        sys.exit(not all(dp.testing.spawn(measure, args.ranks, args.rounds, root, args.only, device="cpu")))


if __name__ == "__main__":
    main()
