"""Epochs of dp.ElasticLoader and dp.ElasticStream, and of torch's DataLoader, turn about in one run.

    python benchmarks/loader.py [--ranks 2] [--turns 7] [--only loader|stream]

The targets: on a TensorDataset with the default collate_fn, at least 0.7x DataLoader's rate; with 10^8 samples, the
first batch within 1 s and 100 MB, also in the middle of an epoch. For a stream, at least 0.8x the rate of a DataLoader
over the same reader, in memory that does not grow with the data. The exit status is 1 if one is missed.
"""

import argparse
import io
import itertools
import json
import sys
import tarfile
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from harness import OURS, Entry, Result, contest, format_seconds, peak_megabytes, table_head, table_row
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

import dualplane as dp

PEER = "DataLoader"
LEAST_RATIO = 0.7
HUGE = 10**8
MOST_SECONDS = 1
MOST_MEGABYTES = 100
LEAST_STREAM_RATIO = 0.8
MOST_GROWTH_MEGABYTES = 10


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


def read_numbers(shard: tuple[range, Path]) -> Iterator[int]:
    yield from shard[0]


def read_tensors(shard: tuple[range, Path]) -> Iterator[dict[str, Any]]:
    for number in shard[0]:
        yield {"id": number, "features": torch.ones(32)}


def read_images(shard: tuple[range, Path]) -> Iterator[dict[str, Any]]:
    for number in shard[0]:
        yield {"id": number, "image": torch.rand(3, 224, 224)}


def read_json_lines(shard: tuple[range, Path]) -> Iterator[dict[str, Any]]:
    with shard[1].open() as lines:
        for row in map(json.loads, lines):
            yield {"id": row["id"], "tokens": torch.tensor(row["tokens"])}


def read_tar(shard: tuple[range, Path]) -> Iterator[dict[str, Any]]:
    with tarfile.open(shard[1], "r|") as archive:
        for member in archive:
            yield {"id": int(member.name), "bytes": np.frombuffer(archive.extractfile(member).read(), np.uint8).copy()}


def read_texts(shard: tuple[range, Path]) -> Iterator[dict[str, Any]]:
    for number in shard[0]:
        yield {"id": number, "text": "some words of a text " * (100 + number % 50)}


def tokenize(sample: dict[str, Any]) -> dict[str, Any]:
    return {"id": sample["id"], "tokens": torch.tensor([zlib.crc32(word.encode()) for word in sample["text"].split()])}


def read_tokenized(shard: tuple[range, Path]) -> Iterator[dict[str, Any]]:
    return map(tokenize, read_texts(shard))


def pad(samples: list[Any]) -> dict[str, Any]:
    tokens = pad_sequence([sample["tokens"] for sample in samples], batch_first=True)
    return {"id": torch.tensor([sample["id"] for sample in samples]), "tokens": tokens}


def tokenize_and_pad(samples: list[Any]) -> dict[str, Any]:
    return pad(list(map(tokenize, samples)))


def write_shard(read: Callable[..., Any], numbers: range, path: Path) -> None:
    if read is read_json_lines:
        path.write_text("".join(json.dumps({"id": number, "tokens": list(range(128))}) + "\n" for number in numbers))
    elif read is read_tar:
        with tarfile.open(path, "w") as archive:
            for number in numbers:
                member = tarfile.TarInfo(str(number))
                member.size = 4096
                archive.addfile(member, io.BytesIO(bytes(member.size)))


class StreamCase(NamedTuple):
    """An epoch of `steps` batches of `batch_size` samples a rank, from `shards` a rank or `shards_in_all`."""

    name: str
    read: Callable[[tuple[range, Path]], Iterator[Any]]
    batch_size: int
    steps: int
    shards: int = 4
    workers: int = 0
    collate: Callable[[list[Any]], Any] | None = None
    shards_in_all: int | None = None


STREAM_CASES = [
    StreamCase("integers", read_numbers, 4, 4000),
    StreamCase("integers", read_numbers, 32, 2000),
    StreamCase("integers", read_numbers, 256, 500),
    StreamCase("integers from 32 shards a rank", read_numbers, 32, 2000, shards=32),
    StreamCase("integers, your own `collate_fn`", read_numbers, 32, 2000, collate=own_collate),
    StreamCase("small tensors", read_tensors, 32, 500),
    StreamCase("small tensors", read_tensors, 32, 500, workers=2),
    StreamCase("JSON Lines of 128 tokens", read_json_lines, 32, 200),
    StreamCase("JSON Lines of 128 tokens", read_json_lines, 32, 200, workers=2),
    StreamCase("tar members of 4 kB", read_tar, 32, 100),
    StreamCase("tar members of 4 kB", read_tar, 32, 100, workers=2),
    StreamCase("integers from 1 shard", read_numbers, 32, 2000, shards_in_all=1),
    StreamCase("integers from 5 shards", read_numbers, 32, 2000, shards_in_all=5),
    StreamCase("small tensors from 1 shard", read_tensors, 32, 500, shards_in_all=1),
    StreamCase("small tensors from 5 shards", read_tensors, 32, 500, shards_in_all=5),
    StreamCase("JSON Lines from 1 shard", read_json_lines, 32, 100, shards_in_all=1),
    StreamCase("JSON Lines from 5 shards", read_json_lines, 32, 100, shards_in_all=5),
    StreamCase("texts, tokenized in `read`", read_tokenized, 32, 40, workers=2, collate=pad),
    StreamCase("texts, tokenized in `collate_fn`", read_texts, 32, 40, workers=2, collate=tokenize_and_pad),
    StreamCase("600 kB images", read_images, 32, 12),
    StreamCase("600 kB images", read_images, 32, 12, workers=2),
]


class PlainStream(IterableDataset):
    """The usual way: each rank, and in it each worker, reads every n-th shard.

    If the shards do not divide among the ranks, each reads them all and keeps every n-th sample, as in `datasets`.
    """

    def __init__(self, shards: list[Any], read: Callable[[Any], Iterator[Any]], rank: int, world_size: int) -> None:
        divides = len(shards) % world_size == 0
        self.shards = shards[rank::world_size] if divides else shards
        self.kept = None if divides else (rank, None, world_size)
        self.read = read

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        own = self.shards[worker.id :: worker.num_workers] if worker else self.shards
        samples = itertools.chain.from_iterable(map(self.read, own))
        return itertools.islice(samples, *self.kept) if self.kept else samples


def stream_epochs(ctx: dp.CommContext, loader: Iterable[Any], size: int) -> Entry:
    entry = epochs(ctx, (), size)
    return entry._replace(run=lambda: [batch["id"] if isinstance(batch, dict) else batch for batch in loader])


def compare_streams(ctx: dp.CommContext, case: StreamCase, turns: int, directory: Path) -> Result:
    count = case.shards_in_all or case.shards * ctx.world_size
    length = case.batch_size * case.steps * ctx.world_size // count
    shards = [(range(at * length, (at + 1) * length), directory / f"{case.read.__name__}-{at}") for at in range(count)]
    for shard in shards[ctx.rank :: ctx.world_size]:
        write_shard(case.read, *shard)
    ctx.barrier()
    options = {"num_workers": case.workers, "persistent_workers": case.workers > 0, "collate_fn": case.collate}
    global_batch_size = case.batch_size * ctx.world_size
    loaders = {
        OURS: dp.ElasticStream(ctx, shards, read=case.read, global_batch_size=global_batch_size, **options),
        PEER: DataLoader(PlainStream(shards, case.read, ctx.rank, ctx.world_size), case.batch_size, **options),
    }
    taken = contest(ctx, {name: stream_epochs(ctx, one, length * count) for name, one in loaders.items()}, turns)
    return Result(
        f"stream of {case.name}, batch {case.batch_size}" + (f", {case.workers} workers" if case.workers else ""),
        {name: [seconds / case.steps for seconds in epoch] for name, epoch in taken.items()},
        {PEER: LEAST_STREAM_RATIO},
    )


def stream_rates(ctx: dp.CommContext, turns: int, directory: str) -> bool:
    torch.set_num_threads(1)
    say(ctx, "\n" + table_head([PEER]))
    met = True
    for case in STREAM_CASES:
        result = compare_streams(ctx, case, turns, Path(directory))
        met &= all(result.verdicts().values())
        say(ctx, table_row(result, [PEER]))
    return met


def stream_memory(ctx: dp.CommContext) -> bool:
    """The peak over an epoch of uneven shards of small tensors, with a shuffle buffer."""
    torch.set_num_threads(1)
    say(ctx, "\n| a stream's samples | peak memory | state | target |\n|--:|--:|--:|---|")
    peaks = []
    for size in (100_000, 1_000_000):
        shards = [(range(size * tenths // 10), None) for tenths in (1, 2, 3, 4)]
        stream = dp.ElasticStream(ctx, shards, read=read_tensors, global_batch_size=64, shuffle_buffer=1000)
        states = []

        def run(stream: dp.ElasticStream = stream, states: list[Any] = states) -> None:
            for _ in stream:
                states[:] = [stream.weight, stream.state_dict()]

        peaks.append(peak_megabytes(ctx, Entry(run, bool)))
        met = peaks[-1] <= peaks[0] + MOST_GROWTH_MEGABYTES
        target = f"{MOST_GROWTH_MEGABYTES} MB more at most" if len(peaks) > 1 else ""
        verdict = target if met else f"**{target}: MISSED**"
        say(ctx, f"| {size:,} | {peaks[-1]:.1f} MB | {len(json.dumps(states[1]))} B | {verdict} |")
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--turns", type=int, default=7, help="measured turns for each loader and row")
    parser.add_argument("--only", choices=["loader", "stream"])
    args = parser.parse_args()
    print(f"{args.ranks} ranks, torch {torch.__version__}\n")
    met = []
    with tempfile.TemporaryDirectory() as checkpoints, tempfile.TemporaryDirectory() as shards:
        if args.only != "stream":
            print(f"| the first batch of {HUGE:,} samples | time | memory | target |\n|---|--:|--:|---|", flush=True)
            for _ in range(2):
                met += dp.testing.spawn(first_batches, args.ranks, checkpoints, device="cpu")
            met += dp.testing.spawn(rates, args.ranks, args.turns, device="cpu")
        if args.only != "loader":
            met += dp.testing.spawn(stream_rates, args.ranks, args.turns, shards, device="cpu")
            met += dp.testing.spawn(stream_memory, args.ranks, device="cpu")
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
