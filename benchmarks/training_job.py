"""The job that the chaos and recovery benchmarks disturb: dropout, augmentation, Adam and a scheduler.

It trains until it has made `--steps` steps, or a file named `stop` appears in its directory. Each worker announces
what it is about to do on a socket there. So `resume` says that `sync()` has returned, and `load` that a commit has.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import json
import os
import random
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import dualplane as dp

FEATURES, CLASSES, SAMPLES = 256, 10, 2000


class Event(NamedTuple):
    """A worker's announcement."""

    time: float
    rank: int
    pid: int
    phase: str
    step: int  # how many are finished
    world_size: int
    epoch: int  # with `samples`, only in the phase `step`
    samples: Sequence[int]


class Job(NamedTuple):
    """The job's settings."""

    directory: Path
    width: int = 256
    batch_size: int = 96
    workers: int = 0  # of each DataLoader
    save_every: int = 7
    steps: int | None = None
    ballast: int = 0  # MB of further state, which costs no arithmetic

    def saves_at(self, step: int) -> bool:
        """Whether that step's commit is a `save()`."""
        return step % (self.save_every + 1) == 0


class Samples(torch.utils.data.Dataset):
    def __init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        self.inputs = torch.randn(SAMPLES, FEATURES, generator=generator)
        self.labels = self.inputs[:, :CLASSES].argmax(dim=1)

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.inputs[index] * random.uniform(0.8, 1.2) + 0.1 * torch.randn(FEATURES), self.labels[index]


def make_model(width: int) -> nn.Module:
    torch.manual_seed(0)
    hidden = [nn.Linear(FEATURES, width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, CLASSES))


def make_optimizer(model: nn.Module) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, weight_decay=1e-4)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0=50)


class Announcer:
    """A worker's end of the socket."""

    def __init__(self, directory: Path, rank: int, world_size: int) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._address = str(directory / "events")
        self._rank = rank
        self._world_size = world_size

    def __call__(self, phase: str, step: int = 0, epoch: int = 0, samples: Sequence[int] = ()) -> None:
        event = Event(time.monotonic(), self._rank, os.getpid(), phase, step, self._world_size, epoch, samples)
        with contextlib.suppress(OSError):  # nobody is listening
            self._socket.sendto(json.dumps(event).encode(), self._address)


def raise_fault(*_: object) -> None:
    raise RuntimeError("an injected fault")


def train(ctx: dp.CommContext, job: Job) -> dict[str, object]:
    signal.signal(signal.SIGUSR1, raise_fault)
    torch.set_num_threads(1)
    announce = Announcer(job.directory, ctx.rank, ctx.world_size)
    announce("build")
    model = dp.DDP(ctx, make_model(job.width))
    optimizer, scheduler = make_optimizer(model)
    loader = dp.ElasticLoader(ctx, Samples(), global_batch_size=job.batch_size, num_workers=job.workers)
    torch.manual_seed(1 + ctx.rank)
    items = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader, "step": 0}
    checkpoints = dp.Checkpoints(job.directory / "checkpoints", every=job.save_every)
    items["losses"] = dp.PerRank(0.0, on_resize="reset")
    items["ballast"] = ballast = torch.zeros(1 + job.ballast * 250_000)
    state = dp.State(ctx, items, checkpoints=checkpoints)
    announce("sync")
    state.sync()
    announce("resume", state.step)
    for inputs, labels in forever(loader):
        if state.step == job.steps or ctx.broadcast((job.directory / "stop").exists()):
            break
        announce("step", state.step, loader.epoch, loader.indices)
        loss = nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        (loss * loader.weight).backward()
        optimizer.step()
        scheduler.step()
        state.step += 1
        state.losses += loss.item()
        ballast[state.step * 65_537 % len(ballast)] += 1
        if job.saves_at(state.step):
            announce("save", state.step)
            state.save()
        else:
            announce("commit", state.step)
            state.commit()
        announce("load", state.step)
    bits = ctx.all_gather(fingerprint(model, optimizer, ballast, state.losses))
    result = {"steps": state.step, "bits": bits}
    if ctx.rank == 0:
        (job.directory / "result.json").write_text(json.dumps(result))
    return result


def forever(loader: dp.ElasticLoader) -> Iterator[list[torch.Tensor]]:
    while True:
        yield from loader


def fingerprint(model: nn.Module, optimizer: torch.optim.Optimizer, ballast: torch.Tensor, losses: float) -> str:
    """A hash of the weights, Adam's moments, the learning rate, the ballast and the sum of all this rank's losses."""
    digest = hashlib.sha256(repr((losses, optimizer.param_groups[0]["lr"])).encode())
    digest.update(ballast.numpy().tobytes())
    for parameter in model.parameters():
        for tensor in (parameter, *(moment for _, moment in sorted(optimizer.state[parameter].items()))):
            digest.update(tensor.detach().numpy().tobytes())
    return digest.hexdigest()[:16]


def train_with_stock_torch(job: Job) -> None:
    """The same job as people write it without dualplane: `torch.save` every so many steps."""
    dist.init_process_group("gloo")
    announce = Announcer(job.directory, dist.get_rank(), dist.get_world_size())
    model = nn.parallel.DistributedDataParallel(make_model(job.width))
    optimizer, scheduler = make_optimizer(model)
    items, path, step = {"model": model, "optimizer": optimizer, "scheduler": scheduler}, job.directory / "last.pt", 0
    if path.exists():
        saved = torch.load(path)
        step = saved["step"]
        for name, item in items.items():
            item.load_state_dict(saved[name])
    samples = Samples()
    sampler = torch.utils.data.DistributedSampler(samples)
    loader = torch.utils.data.DataLoader(samples, job.batch_size // dist.get_world_size(), sampler=sampler)
    while True:
        sampler.set_epoch(step)
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            scheduler.step()
            step += 1
            if step % job.save_every == 0 and dist.get_rank() == 0:
                torch.save({"step": step, **{name: item.state_dict() for name, item in items.items()}}, f"{path}.part")
                os.replace(f"{path}.part", path)
            announce("load", step)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["warm", "cold", "stock"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--timeout", type=float, default=60)
    for name, default in Job._field_defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    args = parser.parse_args(words)
    job = Job(*(getattr(args, name) for name in Job._fields))
    if args.mode == "warm":
        dp.run_elastic(train, job, max_retries=10, timeout=args.timeout)
    elif args.mode == "cold":
        with dp.CommContext(timeout=args.timeout) as ctx:
            train(ctx, job)
    else:
        train_with_stock_torch(job)


if __name__ == "__main__":
    main()
