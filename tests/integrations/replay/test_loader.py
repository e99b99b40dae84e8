"""A ResumableLoader gives what its loader alone would, from any point at which it is resumed."""

import logging
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from dualplane.integrations.replay import ResumableLoader

SIZE = 14
EPOCHS = 3

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Numbers(Dataset):
    def __init__(self, draw=lambda: 0.0):
        self.draw = draw

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        vars(self).setdefault("read", set()).add(index)
        return torch.tensor([index, self.draw()], dtype=torch.float64)


class Stream(IterableDataset):
    """It counts its epochs, and shuffles through a buffer."""

    def __init__(self, draw):
        self.draw = draw
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        worker = get_worker_info()
        buffer = []
        for index in range(worker.id if worker else 0, SIZE, worker.num_workers if worker else 1):
            buffer.append(torch.tensor([index, self.epoch], dtype=torch.float64))
            if len(buffer) == 3:
                yield buffer.pop(int(self.draw() * 3))
        yield from buffer


class Masking:
    """Like transformers' collator with a seed, it makes a generator in each process that uses it."""

    generator = None
    pid = None

    def __call__(self, samples):
        if self.pid != os.getpid():
            self.pid = os.getpid()
            self.generator = torch.Generator().manual_seed(5)
        return torch.stack(samples) + torch.rand(len(samples), 1, generator=self.generator)


class Buckets:
    """A batch sampler that shuffles its list where it lies, and draws at each batch."""

    def __init__(self):
        self.indices = list(range(SIZE))

    def __iter__(self):
        random.shuffle(self.indices)
        for start in range(0, SIZE, 2):
            yield self.indices[start : start + 2][:: 1 if torch.rand(()) < 0.5 else -1]


def draw_from_all():
    return torch.rand(()).item() + random.random() + np.random.rand()


def own_generator():
    return np.random.default_rng(3).random


LOADERS = {
    "shuffled": lambda **options: DataLoader(Numbers(), 2, shuffle=True, **options),
    "seeded": lambda **options: DataLoader(Numbers(), 2, True, generator=torch.Generator().manual_seed(1), **options),
    "augmented": lambda **options: DataLoader(Numbers(draw_from_all), 2, shuffle=True, **options),
    "own generator": lambda **options: DataLoader(Numbers(own_generator()), 2, shuffle=True, **options),
    "masked": lambda **options: DataLoader(Numbers(), 2, shuffle=True, collate_fn=Masking(), **options),
    "buckets": lambda **options: DataLoader(Numbers(draw_from_all), batch_sampler=Buckets(), **options),
    "unbatched": lambda **options: DataLoader(Numbers(draw_from_all), None, shuffle=True, **options),
    "stream": lambda **options: DataLoader(Stream(random.random), 2, **options),
    "stream that draws as the model does": lambda **options: DataLoader(Stream(lambda: torch.rand(())), 2, **options),
}
WORKERS = {"none": {}, "two": {"num_workers": 2}, "persistent": {"num_workers": 2, "persistent_workers": True}}


def seed(number):
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(number)


def train(loader, commits=None, epoch=0, used=0, limit=None):
    """Like Accelerate, it fetches one batch ahead. Like dropout, each step draws."""
    seen = []

    def commit(epoch, used):
        if commits is not None:
            generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
            commits.append((epoch, used, len(seen), loader.position(), generators))

    for epoch in range(epoch, EPOCHS):  # noqa: B020
        batches = iter(loader)
        ahead = next(batches, None)
        while ahead is not None and used != limit:
            batch = ahead
            ahead = next(batches, None)
            seen.append((batch.tolist(), torch.rand(()).item()))
            used += 1
            commit(epoch, used)
        used = 0
        if isinstance(loader, ResumableLoader):
            loader.end_pass()
            commit(epoch + 1, 0)
    return seen


def check_every_resume(make, limit=None, every=1):
    seed(0)
    stock = train(make(), limit=limit)
    seed(0)
    commits = []
    assert train(ResumableLoader(make()), commits, limit=limit) == stock
    for epoch, used, steps, position, generators in commits[::every]:
        seed(99)
        loader = ResumableLoader(make())
        for set_state, state in zip(
            (random.setstate, np.random.set_state, torch.set_rng_state), generators, strict=True
        ):
            set_state(state)
        loader.resume(position, used)
        later = []
        assert train(loader, later, epoch, used, limit) == stock[steps:], (epoch, used)
        if later and every > 1:  # Once more, from a commit that a resumed loader has made.
            epoch, used, more, position, generators = later[0]
            loader = ResumableLoader(make())
            random.setstate(generators[0])
            np.random.set_state(generators[1])
            torch.set_rng_state(generators[2])
            loader.resume(position, used)
            assert train(loader, None, epoch, used, limit) == stock[steps + more :], (epoch, used)


@pytest.mark.parametrize("kind", LOADERS)
def test_a_resume_gives_the_same_batches_and_draws(kind, caplog):
    check_every_resume(LOADERS[kind])
    check_every_resume(LOADERS[kind], limit=4, every=2)
    assert not caplog.records


@pytest.mark.long
@pytest.mark.parametrize("workers", ["two", "persistent"])
@pytest.mark.parametrize("kind", ["seeded", "augmented", "masked", "buckets", "stream"])
def test_so_it_does_with_workers(kind, workers, caplog):
    check_every_resume(lambda: LOADERS[kind](**WORKERS[workers]), every=int(os.environ.get("EVERY", 4)))
    assert not caplog.records


@pytest.mark.long
def test_so_it_does_if_persistent_workers_are_cut_short():
    check_every_resume(lambda: LOADERS["augmented"](**WORKERS["persistent"]), limit=2)


def position_after(loader, batches):
    iterator = iter(loader)
    taken = [next(iterator) for _ in range(batches)]
    return loader.position(), torch.cat(taken)[:, 0].tolist()


def test_a_resume_loads_no_batch_that_was_used():
    position, used = position_after(ResumableLoader(LOADERS["shuffled"]()), 5)
    loader = ResumableLoader(LOADERS["shuffled"]())
    loader.resume(position, 5)
    assert len(list(loader)) == 2
    assert loader.dataset.read == set(range(SIZE)) - set(used)


def test_batches_of_another_size_go_on_in_the_same_order():
    position, used = position_after(ResumableLoader(LOADERS["shuffled"]()), 3)
    loader = ResumableLoader(DataLoader(Numbers(), 3, shuffle=True))
    loader.resume(position, 2, is_exact=False)
    assert sorted(used + torch.cat(list(loader))[:, 0].tolist()) == list(range(SIZE))


@pytest.mark.parametrize("dataset", [Numbers, lambda: Stream(lambda: 0)])
def test_other_data_is_noticed(dataset, caplog):
    position, _ = position_after(ResumableLoader(DataLoader(dataset(), 2)), 3)
    with caplog.at_level(logging.WARNING):
        ResumableLoader(DataLoader(dataset(), 3)).resume(position, 3)
    assert "not what it was before the restart" in caplog.text


def test_a_commit_is_small_when_loading_draws_nothing():
    position, _ = position_after(ResumableLoader(LOADERS["shuffled"]()), 5)
    assert len(position) < 6000


def test_an_iterator_is_refused():
    with pytest.raises(ValueError, match="can be read only once"):
        ResumableLoader(iter([1, 2]))
