"""Datasets that run none of the program's code give the batches that they would give sample by sample."""

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from dualplane.data.plain import is_plain_collate
from tests.data.test_loader import draws, make, values

ROWS = torch.arange(120.0).view(10, 12)
TENSORS = TensorDataset(
    ROWS,
    ROWS[:, 1:],
    ROWS[:, 0] > 50,
    ROWS[:, :0],
    torch.arange(10).to(torch.uint16),
    ROWS.view(10, 3, 2, 2).contiguous(memory_format=torch.channels_last),
)


class Wrapped:
    """The same samples, from code that the loader cannot see through."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


DATASETS = {
    "tensors": TENSORS,
    "tensor": ROWS,
    "conjugate": TensorDataset((ROWS * 1j).conj()),
    "array": ROWS.numpy(),
    "pairs": [(row, 1) for row in ROWS],
    "gradients": TensorDataset(ROWS.clone().requires_grad_()),
    "negative-indices": Subset(TENSORS, [3, -1, 3, -10, 0]),
    "nested-subsets": Subset(Subset(TENSORS, np.arange(9, 0, -1)), torch.tensor([8, 1, 2, 5, 0])),
    "column-of-indices": Subset(ROWS, (ROWS[:, 0] > 50).nonzero()),
}


@pytest.mark.parametrize(("name", "workers"), [*((name, 0) for name in DATASETS), ("tensors", 1)])
def test_batches_have_the_values_and_layout_of_default_collate(name, workers):
    loader = make(DATASETS[name], global_batch_size=4, num_workers=workers)
    for batch, expected in zip(loader, make(Wrapped(DATASETS[name]), global_batch_size=4), strict=True):
        assert type(batch) is type(expected)
        torch.testing.assert_close(batch, expected, rtol=0, atol=0, check_stride=workers == 0)
        assert batch[0].requires_grad == expected[0].requires_grad


def test_a_batch_is_a_copy():
    dataset = TensorDataset(torch.ones(4))
    for (batch,) in make(dataset, global_batch_size=2, shuffle=False):
        batch.zero_()
    assert dataset.tensors[0].tolist() == [1] * 4


def test_an_index_out_of_range_raises():
    with pytest.raises(IndexError, match="index 10 is out of bounds"):
        list(make(Subset(TENSORS, [0, 10]), global_batch_size=2))


def test_a_collate_fn_draws_as_it_does_on_any_dataset():
    def mix(samples):
        return default_collate(samples)[0].tolist(), draws()

    batches = list(make(TENSORS, global_batch_size=4, collate_fn=mix))
    assert batches == list(make(Wrapped(TENSORS), global_batch_size=4, collate_fn=mix))
    assert len({drawn for _, drawn in batches}) == 3


class Augmented(TensorDataset):
    def __getitem__(self, index):
        return torch.rand(())


class Resampled(list):
    def __getitem__(self, index):
        return torch.randint(10, ()).item()


@pytest.mark.parametrize("dataset", [Augmented(ROWS), Subset(ROWS, Resampled(range(10)))])
def test_subclasses_have_each_sample_seeded(dataset):
    assert values(make(dataset, global_batch_size=10)) == values(make(Wrapped(dataset), global_batch_size=10))


def test_a_collate_fn_is_plain_only_if_it_can_reach_no_generator():
    draw = np.random.default_rng(0).random
    assert all(map(is_plain_collate, [default_collate, list, torch.stack, lambda samples: samples[::-1]]))
    others = [
        lambda _: draw(),
        lambda _: draws(),
        lambda _, own=draw: own(),
        lambda each: [draws() for _ in each],
        draw,
    ]
    assert not any(map(is_plain_collate, others))
