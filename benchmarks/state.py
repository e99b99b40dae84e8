"""What a commit, a checkpoint and a newcomer's sync cost, beside their peers in the same run.

    python benchmarks/state.py [--ranks 2] [--megabytes 256]
    python benchmarks/state.py --steps [--ranks 2]
    python benchmarks/state.py --many
    python benchmarks/state.py --lora [--ranks 2]
    python benchmarks/state.py --gpu [--ranks 1] [--batch 256]

The targets: a commit is 3x faster than copy.deepcopy and within 1.5x a bare copy, and a checkpoint delays it by no more
than its own time; a newcomer gets the state within 2x the time of a broadcast to it; a small MLP's commit takes a fifth
of its step; a ResNet-50 step that commits is within 5% of one that does not. The exit status is 1 if one is missed.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import logging
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

import dualplane as dp
from dualplane.elastic.commit.saving import rescue
from dualplane.system import lifetime

TENSORS = 400
Times = dict[str, list[float]]


def make_model(megabytes: int, seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    return nn.ParameterList(torch.rand((megabytes << 18) // TENSORS) for _ in range(TENSORS)).requires_grad_(False)


def change(model: nn.Module) -> None:
    for parameter in model.parameters():
        parameter += 1


def timed(ctx: dp.CommContext, work: Callable[[], object]) -> float:
    """The slowest rank's time. Freeing the result is not counted."""
    ctx.barrier()
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    del result
    return ctx.all_reduce(seconds, op="max")


def commits(ctx: dp.CommContext, megabytes: int, directory: str) -> Times:
    model = make_model(megabytes)
    plain = dp.State(ctx, {"model": model})
    times: Times = {"deepcopy": [], "commit": [], "commit that starts a write": [], "commit during a write": []}
    for _ in range(2):  # Each slot's pages are made once.
        plain.commit()
    share = list(model.parameters())[ctx.rank :: ctx.world_size]
    rooms = copy.deepcopy(share)
    times["bare copy"] = []  # Each rank's share, into memory that it has used before.
    kept = [None]  # As in Horovod, each copy replaces the last.
    for _ in range(12):
        change(model)
        times["deepcopy"].append(timed(ctx, lambda: kept.__setitem__(0, copy.deepcopy(model.state_dict()))))
        change(model)
        times["commit"].append(timed(ctx, plain.commit))
        change(model)
        times["bare copy"].append(timed(ctx, lambda: list(map(torch.Tensor.copy_, rooms, share))))
    saving = dp.State(ctx, {"model": model}, checkpoints=dp.Checkpoints(directory, every=4, keep=1))
    for number in range(1, 23):
        change(model)
        seconds = timed(ctx, saving.commit)
        if number > 2 and number % 4 != 3:
            times["commit during a write" if number % 4 else "commit that starts a write"].append(seconds)
        if number % 4 == 3:
            time.sleep(0.5)
    expected = copy.deepcopy(model.state_dict())
    change(model)
    saving.rollback()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    return times


class Loop(NamedTuple):
    """A training loop that commits after every step."""

    widths: tuple[int, ...] = (784, 128, 128, 10)
    batch: int = 64
    dropout: float = 0.0  # With it, each rank's generator moves at every step.
    has_average: bool = False  # An item whose state dict has tensors, and is neither a module's nor an optimizer's.
    counts_calls: bool = False  # An attribute of the model changes at every step, so nothing of it can be reused.
    limit: float | None = None


LOOPS = {
    "784-128-128-10": Loop(limit=0.2),
    "the same, batches of 512": Loop(batch=512),
    "with dropout": Loop(dropout=0.1),
    "with an average of the weights": Loop(has_average=True),
    "with a counter on the model": Loop(counts_calls=True),
    "16-32-10": Loop((16, 32, 10)),
    "784-128-10, 12 layers": Loop((784, *[128] * 11, 10)),
}


class Average:
    def __init__(self, model: nn.Module) -> None:
        self.tensors = [parameter.detach().clone() for parameter in model.parameters()]

    def update(self, model: nn.Module) -> None:
        for tensor, parameter in zip(self.tensors, model.parameters(), strict=True):
            tensor.lerp_(parameter.detach(), 0.01)

    def state_dict(self) -> dict[str, list[torch.Tensor]]:
        return {"tensors": self.tensors}

    def load_state_dict(self, state: dict[str, list[torch.Tensor]]) -> None:
        self.tensors = state["tensors"]


def train(ctx: dp.CommContext, loop: Loop, directory: str) -> tuple[float, float]:
    """The median seconds of a step, with the loading of its batch, and of the commit after it, on the slowest rank."""
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(loop.widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), *[nn.Dropout(loop.dropout)] * bool(loop.dropout)]
    net = nn.Sequential(*layers[: -2 if loop.dropout else -1])
    model = dp.DDP(ctx, net)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)
    dataset = torch.utils.data.TensorDataset(torch.randn(8192, loop.widths[0]), torch.randint(10, (8192,)))
    loader = dp.ElasticLoader(ctx, dataset, global_batch_size=loop.batch)
    items = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader, "steps": 0}
    if loop.has_average:
        items["average"] = Average(model)
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints(directory))
    state.sync()
    steps, commits = [], []
    start = time.perf_counter()
    while state.steps < 384:
        for inputs, labels in loader:
            loss = nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            (loss * loader.weight).backward()
            optimizer.step()
            scheduler.step()
            state.steps += 1
            if loop.has_average:
                state.average.update(model)
            if loop.counts_calls:
                net.calls = state.steps
            stepped = time.perf_counter()
            state.commit()
            steps.append(stepped - start)
            start = time.perf_counter()
            commits.append(start - stepped)
    expected = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], scheduler.get_last_lr()])
    optimizer.step()
    scheduler.step()
    state.rollback()
    found = [model.state_dict(), optimizer.state_dict()["state"], [optimizer.param_groups[0]["lr"]]]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return ctx.all_reduce((statistics.median(steps), statistics.median(commits)), op="max")


def train_each(ctx: dp.CommContext, directory: str) -> dict[str, tuple[float, float]]:
    return {name: train(ctx, loop, f"{directory}/{at}") for at, (name, loop) in enumerate(LOOPS.items())}


def show_steps(ranks: int) -> bool:
    """Print each loop's commit beside its step, and return whether all are within their limits."""
    with tempfile.TemporaryDirectory() as directory:
        times = dp.testing.spawn(train_each, ranks, directory, device="cpu")[0]
    print(f"MLPs with AdamW, a scheduler, a loader and a counter, {ranks} ranks, torch {torch.__version__}")
    met = True
    for name, (step, commit) in times.items():
        line = f"{name:32} step {1e3 * step:5.2f} ms  commit {1e3 * commit:5.2f} ms  {commit / step:.2f} of that"
        if (limit := LOOPS[name].limit) is not None:
            met &= commit <= limit * step
            line += f"; at most {limit}: {'ok' if commit <= limit * step else 'MISSED'}"
        print(line)
    return met


class Tuning(NamedTuple):
    """A GPT-2 that commits after every step, with the items that a Hugging Face Trainer has."""

    layers: int = 4
    width: int = 128
    vocabulary: int = 1024
    batch: int = 8  # Sequences of 128 tokens, on each rank.
    has_adapters: bool = True
    trainable_only: bool = True


TUNINGS = {
    "4 x 128, all trained": Tuning(has_adapters=False, trainable_only=False),
    "4 x 128, LoRA, TrainableOnly": Tuning(),
    "6 x 768, LoRA": Tuning(6, 768, 50257, batch=1, trainable_only=False),
    "6 x 768, LoRA, TrainableOnly": Tuning(6, 768, 50257, batch=1),
}


def tune(ctx: dp.CommContext, tuning: Tuning, directory: str) -> dict[str, float]:
    """The seconds of a sync, a step, a commit and a copy of its tensors; the bytes of a checkpoint and in memory."""
    import peft
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=tuning.layers, n_embd=tuning.width, n_head=4, vocab_size=tuning.vocabulary)
    model = transformers.GPT2LMHeadModel(config)
    if tuning.has_adapters:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, fan_in_fan_out=True))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 4, 100)
    item = dp.TrainableOnly(model) if tuning.trainable_only else model
    items = {"model": item, "optimizer": optimizer, "scheduler": scheduler, "losses": dp.PerRank([])}
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints(directory))
    found = {"sync": timed(ctx, state.sync)}
    tokens = torch.randint(tuning.vocabulary, (tuning.batch, 128))  # The same on all ranks, which then need no DDP.

    def step() -> None:
        loss = model(tokens).logits.logsumexp(-1).mean()
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        state.losses.append(loss.item())

    step()
    tensors = [*(trained if tuning.trainable_only else model.parameters())]
    tensors = [one.detach() for one in tensors] + [one for own in optimizer.state.values() for one in own.values()]
    rooms = copy.deepcopy(tensors)
    times: Times = {"step": [], "commit": [], "copy": []}
    for _ in range(12):
        times["step"].append(timed(ctx, step))
        times["commit"].append(timed(ctx, state.commit))
        times["copy"].append(timed(ctx, lambda: list(map(torch.Tensor.copy_, rooms, tensors))))
    found |= {name: statistics.median(own[3:]) for name, own in times.items()}
    found["checkpoint"] = sum(file.stat().st_size for file in state.save().iterdir())
    files = lifetime.folder_of(lifetime.current_launch()).rglob("*")
    return {**found, "memory": sum(512 * file.lstat().st_blocks for file in files)}


def tune_each(ctx: dp.CommContext, directory: str) -> dict[str, dict[str, float]]:
    return {name: tune(ctx, tuning, f"{directory}/{at}") for at, (name, tuning) in enumerate(TUNINGS.items())}


def show_tunings(ranks: int) -> bool:
    """Print each fine-tuning's costs, and return whether TrainableOnly's commits take under 3% of their steps."""
    with tempfile.TemporaryDirectory() as directory:
        results = dp.testing.spawn(tune_each, ranks, directory, device="cpu")[0]
    print(f"GPT-2s with AdamW and a schedule, {ranks} ranks, torch {torch.__version__}")
    met = True
    for name, found in results.items():
        share = found["commit"] / found["step"]
        met &= share < 0.03 or not TUNINGS[name].trainable_only
        seconds = "  ".join(f"{key} {1e3 * found[key]:7.2f} ms" for key in ("sync", "step", "commit", "copy"))
        sizes = "  ".join(f"{key} {found[key] / 1e6:6.2f} MB" for key in ("checkpoint", "memory"))
        print(f"{name:29} {seconds}  {sizes}  {share:.1%} of the step")
    return met


def many_tensors(ctx: dp.CommContext, count: int, as_parameters: bool) -> dict[str, float]:
    """Seconds for each call, and the growth of the peak memory in MB, for that many tensors of 16 elements."""
    tensors = {f"t{index}": torch.full((16,), float(index)) for index in range(count)}
    items: dict[str, object] = {"tensors": tensors}
    if as_parameters:
        model = nn.ParameterDict(tensors)
        items = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    state = dp.State(ctx, items)
    found = {"sync": timed(ctx, state.sync)}
    found["commit"] = statistics.median(timed(ctx, state.commit) for _ in range(3))
    found["rollback"] = timed(ctx, state.rollback)
    return {**found, "MB": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024}


def show_growth(ranks: int) -> bool:
    """Print what ten times the tensors cost, and return whether that is within fifteen times as much."""
    met = True
    for as_parameters in (False, True):
        few, many = (
            dp.testing.spawn(many_tensors, ranks, count, as_parameters, device="cpu")[0] for count in (10_000, 100_000)
        )
        print(f"10,000 and 100,000 {'parameters, with an optimizer' if as_parameters else 'tensors in a dict'}")
        for name in few:
            met &= many[name] <= 15 * few[name]
            print(f"  {name:10} {few[name]:8.3f} {many[name]:8.3f}  {many[name] / few[name]:.1f}x")
    return met


def host_job(ctx: dp.CommContext, launch: str, megabytes: int) -> tuple[float, float]:
    """Each rank plays a host, with commit memory of its own. Alone, rank 0 leaves a commit for the next job."""
    os.environ["DUALPLANE_LAUNCH"] = f"{launch}-{ctx.rank}"
    logging.getLogger("dualplane").setLevel(logging.ERROR)
    model = make_model(megabytes, seed=ctx.world_size + ctx.rank)
    state = dp.State(ctx, {"model": model})
    if ctx.world_size == 1:
        state.commit()
        return 0, 0
    value = model.state_dict() if ctx.rank == 0 else None
    times = timed(ctx, lambda: ctx.broadcast(value)), timed(ctx, state.sync)
    torch.testing.assert_close(model.state_dict(), make_model(megabytes, seed=1).state_dict(), rtol=0, atol=0)
    return times


def newcomer(megabytes: int) -> Times:
    launch = lifetime.launch_name(os.getpid())
    times: Times = {"broadcast": [], "sync": []}
    try:
        dp.testing.spawn(host_job, 1, launch, megabytes, device="cpu")
        for _ in range(5):
            broadcast, sync = dp.testing.spawn(host_job, 2, launch, megabytes, device="cpu", shared_memory=False)[0]
            times["broadcast"].append(broadcast)
            times["sync"].append(sync)
            rescue.release(f"{launch}-1")
    finally:
        for rank in range(2):
            rescue.release(f"{launch}-{rank}")
    return times


def resnet_steps(ctx: dp.CommContext, batch: int) -> Times:
    import torchvision

    torch.backends.cudnn.benchmark = True
    model = dp.DDP(ctx, torchvision.models.resnet50().to(ctx.device, memory_format=torch.channels_last))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images = torch.randn(batch, 3, 224, 224, device=ctx.device).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(1000, (batch,), device=ctx.device)
    state = dp.State(ctx, {"model": model, "optimizer": optimizer})
    state.sync()

    def steps(commit: bool, count: int = 20) -> None:
        for _ in range(count):
            with torch.autocast(ctx.device.type, torch.bfloat16):
                loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if commit:
                state.commit()
        torch.cuda.synchronize()

    steps(commit=True, count=8)
    times: Times = {"step": [], "step and commit": []}
    for _ in range(5):
        times["step"].append(timed(ctx, lambda: steps(commit=False)) / 20)
        times["step and commit"].append(timed(ctx, lambda: steps(commit=True)) / 20)
    expected = copy.deepcopy(model.state_dict())
    steps(commit=False, count=1)
    state.rollback()
    if ctx.rank == 0:
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    return times


def show(times: Times, peer: str, limits: dict[str, float]) -> bool:
    """Print each row's time as a multiple of the peer's, and return whether all are within their limits."""
    met = True
    for name in (peer, *limits):
        median, least, most = (1e3 * pick(times[name]) for pick in (statistics.median, min, max))
        line = f"{name:28} {median:8.1f} ms  ({least:.1f} to {most:.1f})"
        if name != peer:
            ratio = median / (1e3 * statistics.median(times[peer]))
            met &= ratio <= limits[name]
            line += f"  {ratio:.2f} of that; at most {limits[name]}: {'ok' if ratio <= limits[name] else 'MISSED'}"
        print(line)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--steps", action="store_true", help="time only the commits of small training loops")
    parser.add_argument("--many", action="store_true", help="see that costs grow in step with the number of tensors")
    parser.add_argument("--lora", action="store_true", help="time the commits of GPT-2s; needs transformers and peft")
    parser.add_argument("--ranks", type=int)
    parser.add_argument("--megabytes", type=int, default=256)
    parser.add_argument("--batch", type=int, default=256)
    args = parser.parse_args()
    if args.steps:
        return not show_steps(args.ranks or 2)
    if args.lora:
        return not show_tunings(args.ranks or 2)
    if args.many:
        return not show_growth(args.ranks or 2)
    if args.gpu:
        print(f"ResNet-50, batch {args.batch}, bfloat16, {torch.cuda.get_device_name()}, torch {torch.__version__}")
        return not show(
            dp.testing.spawn(resnet_steps, args.ranks or 1, args.batch)[0], "step", {"step and commit": 1.02}
        )
    print(f"{args.megabytes} MB in {TENSORS} tensors, {args.ranks or 2} ranks, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as directory:
        times = dp.testing.spawn(commits, args.ranks or 2, args.megabytes, directory, device="cpu")[0]
    met = show(times, "deepcopy", {"commit": 0.33})
    met &= show(times, "bare copy", {"commit": 1.5})
    met &= show(times, "commit", {"commit that starts a write": 2, "commit during a write": 2})
    met &= show(newcomer(args.megabytes), "broadcast", {"sync": 2})
    return not (show_steps(args.ranks or 2) and met)


if __name__ == "__main__":
    sys.exit(main())
