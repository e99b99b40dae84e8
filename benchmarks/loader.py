"""Epochs of dp.ElasticLoader and of torch's DataLoader with a DistributedSampler, turn about in one run.

    python benchmarks/loader.py [--ranks 2] [--turns 7]

The targets: on a TensorDataset with the default collate_fn, at least 0.7x DataLoader's rate; with 10^8 samples, the
first batch within 1 s and 100 MB, also in the middle of an epoch. The exit status is 1 if one is missed.
"""

import argparse
import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from harness import OURS, Entry, Result, contest, format_seconds, peak_megabytes, table_head, table_row
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset, default_collate

import dualplane as dp

PEER = "DataLoader"
LEAST_RATIO = 0.7
HUGE = 10**8
MOST_SECONDS = 1
MOST_MEGABYTES = 100


def table(size: int, width: int = 32) -> TensorDataset:
    """Features, and as each sample's label its index."""
    return TensorDataset(torch.rand(size, width), torch.arange(size))


class OwnDataset:
    """A user's class, which might draw random numbers, and so has every sample seeded."""

    def __init__(self, size: int) -> None:
        self.features, self.labels = table(size).tensors

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.features[index], self.labels[index]


def own_collate(samples: list[Any]) -> Any:
    return default_collate(samples)


class Case(NamedTuple):
    """An epoch of `steps` batches of `batch_size` samples a rank."""

    name: str
    build: Callable[[int], Any]
    batch_size: int
    steps: int
    workers: int = 0
    collate: Callable[[list[Any]], Any] | None = None
    target: float | None = LEAST_RATIO


CASES = [
    Case("`TensorDataset`", table, 1, 2000),
    Case("`TensorDataset`", table, 4, 1000),
    Case("`TensorDataset`", table, 32, 500),
    Case("`TensorDataset`", table, 256, 100),
    Case("`TensorDataset`", table, 1, 100, workers=2),
    Case("`TensorDataset`", table, 32, 100, workers=2),
    Case("`TensorDataset`", table, 256, 50, workers=2),
    Case("`TensorDataset` of 4 batches", table, 32, 4),
    Case("`TensorDataset` of 600 kB samples", lambda size: table(size, 150_000), 32, 4),
    Case("`Subset` of a `TensorDataset`", lambda size: Subset(table(size), list(range(size))), 32, 500),
    Case("`TensorDataset`, your own `collate_fn`", table, 32, 200, collate=own_collate, target=None),
    Case("`TensorDataset`, your own `collate_fn`", table, 256, 50, collate=own_collate, target=None),
    Case("your own class that indexes two tensors", OwnDataset, 32, 100, target=None),
]


def epochs(ctx: dp.CommContext, loader: Iterable[Any], size: int) -> Entry:
    def run() -> list[torch.Tensor]:
        return [labels for _, labels in loader]

    def has_each_sample_once(batches: list[torch.Tensor]) -> bool:
        seen = torch.cat(ctx.all_gather(torch.cat(batches)))
        return torch.equal(seen.sort().values, torch.arange(size))

    return Entry(run, has_each_sample_once)


def compare(ctx: dp.CommContext, case: Case, turns: int) -> Result:
    """The seconds that a batch takes."""
    global_batch_size = case.batch_size * ctx.world_size
    dataset = case.build(global_batch_size * case.steps)
    options = {"num_workers": case.workers, "persistent_workers": case.workers > 0, "collate_fn": case.collate}
    loaders = {
        OURS: dp.ElasticLoader(ctx, dataset, global_batch_size=global_batch_size, **options),
        PEER: DataLoader(dataset, case.batch_size, sampler=DistributedSampler(dataset), **options),
    }
    taken = contest(ctx, {name: epochs(ctx, loader, len(dataset)) for name, loader in loaders.items()}, turns)
    return Result(
        f"{case.name}, batch {case.batch_size}" + (f", {case.workers} workers" if case.workers else ""),
        {name: [seconds / case.steps for seconds in epoch] for name, epoch in taken.items()},
        {PEER: case.target} if case.target else {},
    )


def say(ctx: dp.CommContext, text: str) -> None:
    if ctx.rank == 0:
        print(text, flush=True)


def rates(ctx: dp.CommContext, turns: int) -> bool:
    torch.set_num_threads(1)
    say(ctx, "\n" + table_head([PEER]))
    met = True
    for case in CASES:
        result = compare(ctx, case, turns)
        met &= all(result.verdicts().values())
        say(ctx, table_row(result, [PEER]))
    return met


def first_batches(ctx: dp.CommContext, directory: str) -> bool:
    """Start an epoch of a huge dataset and leave a checkpoint in its middle, or resume from that checkpoint."""
    torch.set_num_threads(1)
    dataset = TensorDataset(torch.zeros(1, 32).expand(HUGE, 32))
    loader = dp.ElasticLoader(ctx, dataset, global_batch_size=32 * ctx.world_size)
    state = dp.State(ctx, {"loader": loader}, checkpoints=dp.Checkpoints(directory))
    state.sync()

    def report(name: str) -> bool:
        times = []

        def take_batch() -> list[Any]:
            start = time.perf_counter()
            batches = list(itertools.islice(loader, 1))
            times.append(time.perf_counter() - start)
            return batches

        megabytes = peak_megabytes(ctx, Entry(take_batch, bool))
        seconds = ctx.all_reduce(times[0], op="max")
        met = seconds <= MOST_SECONDS and megabytes <= MOST_MEGABYTES
        target = f"{MOST_SECONDS} s, {MOST_MEGABYTES} MB"
        verdict = target if met else f"**{target}: MISSED**"
        say(ctx, f"| {name} | {format_seconds(seconds)} | {megabytes:.1f} MB | {verdict} |")
        return met

    if loader.state_dict()["position"] == HUGE // 2:
        return report("after a resume there, in new processes")
    met = report("of an epoch")
    loader.load_state_dict(loader.state_dict() | {"position": HUGE // 2})
    state.save()
    list(itertools.islice(loader, 3))
    state.rollback()
    met &= report("after a rollback to the middle of it")
    state.rollback()
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--turns", type=int, default=7, help="measured turns for each loader and row")
    args = parser.parse_args()
    print(f"{args.ranks} ranks, torch {torch.__version__}\n")
    print(f"| the first batch of {HUGE:,} samples | time | memory | target |\n|---|--:|--:|---|", flush=True)
    met = []
    with tempfile.TemporaryDirectory() as directory:
        for _ in range(2):
            met += dp.testing.spawn(first_batches, args.ranks, directory, device="cpu")
    met += dp.testing.spawn(rates, args.ranks, args.turns, device="cpu")
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
