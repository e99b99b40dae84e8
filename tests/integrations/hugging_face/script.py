"""A fine-tuning script, whose options choose among the set-ups under test."""

import copy
import os
import random
import signal

import torch
import transformers
from torch.distributed.tensor import DTensor
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import dualplane as dp
from tests.integrations.hugging_face.sharding import load_sharded, shard_on_the_cpu
from tests.integrations.support import note, point

TIMINGS = ("runtime", "per_second")


def tokens(count, seed):
    rows = torch.randint(1, 48, (count, 8), generator=torch.Generator().manual_seed(seed))
    rows[:, 0] = torch.arange(count)  # A sample's first token is its number.
    return [{"input_ids": row, "labels": row} for row in rows]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        samples = tokens(self.count, 0)
        random.shuffle(samples)
        worker = torch.utils.data.get_worker_info()
        return iter(samples[worker.id :: worker.num_workers] if worker else samples)


def masking_collator(samples):
    batch = transformers.default_data_collator(samples)
    batch["labels"] = batch["labels"].masked_fill(torch.rand(batch["labels"].shape) < 0.2, -100)
    return batch


class Watcher(TrainerCallback):
    """It keeps a log outside the process, and has the points at which the job can be killed."""

    def on_step_begin(self, args, state, control, **_):
        point(f"begin {state.global_step + 1}")

    def on_substep_end(self, args, state, control, **_):
        point(f"substep {state.global_step + 1}")

    def on_optimizer_step(self, args, state, control, **_):
        note("step", state.global_step + 1)

    def on_step_end(self, args, state, control, **_):
        point(f"end {state.global_step}")

    def on_prediction_step(self, args, state, control, **_):
        point(f"evaluation {state.global_step}")

    def on_log(self, args, state, control, logs, **_):
        note("log", state.global_step, without_timings(logs))

    def on_save(self, args, state, control, **_):
        point(f"save {state.global_step}")

    def on_epoch_end(self, args, state, control, **_):
        point(f"epoch {state.global_step}")

    def on_train_end(self, args, state, control, **_):
        point("train end")


class AfterLog(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        point(f"{'log' if 'loss' in logs else 'metrics'} {state.global_step}")


class Remembering(TrainerCallback):
    """State of every kind, and no code to save it."""

    def __init__(self):
        self.losses = []
        self.epochs = 0

    def on_train_begin(self, args, state, control, model, **_):
        self.average = copy.deepcopy(model).requires_grad_(False)
        self.noise = random.Random(0)

    def on_epoch_begin(self, args, state, control, **_):
        self.epochs += 1

    def on_step_end(self, args, state, control, model, **_):
        share = self.noise.random()
        for average, parameter in zip(self.average.parameters(), model.parameters(), strict=True):
            average.data.lerp_(parameter.data, share)

    def on_log(self, args, state, control, logs, **_):
        self.losses += [logs["loss"]] if "loss" in logs else []


class Announcing(TrainerCallback):
    """It logs in the hooks that a restart runs again, and it both fills and trims the history."""

    def __init__(self, trainer):
        self.log = trainer.log

    def on_train_begin(self, args, state, control, **_):
        self.log({"begun": 1})

    def on_epoch_begin(self, args, state, control, **_):
        self.log({"begun": 2})

    def on_step_end(self, args, state, control, **_):
        if state.global_step in (2, 4, 5):
            state.log_history += [{"filler": number} for number in range(10_000)]
        if state.global_step == 3:
            del state.log_history[:-5]


class Preempted(TrainerCallback):
    """It stops at a signal, as a job does whose time is up."""

    def __init__(self, step):
        self.step = step
        self.has_signal = False

    def on_train_begin(self, args, state, control, **_):
        signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "has_signal", True))

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            signal.raise_signal(signal.SIGUSR1)
        control.should_training_stop |= self.has_signal


class Annealing(Trainer):
    """A subclass whose loss depends on a counter of its own."""

    calls = 0

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.add_callback(Announcing(self))

    def compute_loss(self, model, inputs, *args, **kwargs):
        if not model.training:
            return super().compute_loss(model, inputs, *args, **kwargs)
        self.calls += 1
        return super().compute_loss(model, inputs, *args, **kwargs) / self.calls**0.5


class Listing(Trainer):
    """It notes the samples of each step."""

    def training_step(self, model, inputs, *args, **kwargs):
        numbers = self.accelerator.gather(inputs["input_ids"][:, 0].contiguous())
        note("samples", self.state.global_step + 1, numbers.tolist())
        return super().training_step(model, inputs, *args, **kwargs)


class Scaled(Trainer):
    """float16's loss scaling, which Accelerate sets up only on a GPU. It overflows at first, and later grows."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, growth_factor=8, growth_interval=2)
        self.accelerator.unscale_gradients = lambda: self.accelerator.scaler.unscale_(self.optimizer.optimizer)


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        return dp.ElasticLoader(dp.CommContext(), self.train_dataset, global_batch_size=12, drop_last=True)


class ListingOwnLoader(Listing, OwnLoader):
    pass


class FixedBatches(Trainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(torch.utils.data.DataLoader(self.train_dataset, 3))


def without_timings(logs):
    return {name: value for name, value in logs.items() if not name.endswith(TIMINGS) and name != "total_flos"}


def make_model(folder, dropout=0.1, lora=False, seed=0, sharded=False, batch_norm=False):
    transformers.set_seed(seed)
    sizes = {"vocab_size": 48, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    model = GPT2LMHeadModel(GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0))
    if sharded:
        model = load_sharded(folder)
    if batch_norm:
        model.transformer.ln_f = torch.nn.BatchNorm1d(8)
    if lora:
        import peft

        config = peft.LoraConfig(r=2, lora_dropout=dropout, fan_in_fan_out=True, task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config)
    return model


def make_data(folder, kind, count):
    if kind == "stream":
        return Stream(count - 3)
    if kind == "parquet":
        import datasets

        datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # It guards Python's shutdown, which these forks skip.
        rows = [{name: row.tolist() for name, row in sample.items()} for sample in tokens(count, 0)]
        files = [str(folder / f"{os.environ['RANK']}-{number}.parquet") for number in range(4)]
        for number, file in enumerate(files):
            datasets.Dataset.from_list(rows[number::4]).to_parquet(file)
        stream = datasets.IterableDataset.from_parquet(files, cache_dir=str(folder / "cache"))
        return stream.shuffle(seed=1, buffer_size=5)
    return tokens(count, 0)


def make_trainer(folder, *, cls=Trainer, model=None, data="list", samples=44, callbacks=(), collator=None, **arguments):
    defaults = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "ddp_backend": "gloo" if os.environ["WORLD_SIZE"] != "1" else None,
        "report_to": [],
        "disable_tqdm": True,
    }
    return cls(
        make_model(folder, **model or {}),
        TrainingArguments(str(folder / "out"), **defaults | arguments),
        train_dataset=make_data(folder, data, samples),
        eval_dataset=tokens(6, 1),
        data_collator=collator,
        callbacks=[Watcher(), *copy.deepcopy(callbacks), AfterLog()],
    )


def weights_of(model):
    return {key: one.full_tensor() if isinstance(one, DTensor) else one for key, one in model.state_dict().items()}


def fine_tune(folder, *, elastic=None, resume=None, **options):
    """`elastic` has the options of `make_elastic`. Without it, the run is a stock one."""
    trainer = make_trainer(folder, **options)
    if options.get("fsdp"):
        shard_on_the_cpu(trainer)
    if elastic is not None:
        checkpoints = dp.Checkpoints(folder / "commits") if elastic.get("checkpoints") else None
        assert dp.make_elastic(trainer, **elastic | {"checkpoints": checkpoints}) is trainer
    output = trainer.train(resume_from_checkpoint=resume)
    point("after training")
    state = trainer.state
    memory = trainer.pop_callback(Remembering)
    return {
        "weights": {
            "model": weights_of(trainer.model),
            "average": weights_of(memory.average) if memory else {},
        },
        "history": list(map(without_timings, state.log_history)),
        "summary": (output.global_step, output.training_loss, state.best_metric, state.best_global_step),
        "flos": state.total_flos,
        "memory": memory and (memory.losses, memory.epochs),
    }
