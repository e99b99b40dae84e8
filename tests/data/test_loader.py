"""ElasticLoader. It reads only `rank` and `world_size` from a context, so most tests play every rank in turn."""

from __future__ import annotations

import copy
import functools
import gc
import itertools
import logging
import multiprocessing
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import IterableDataset, Subset, get_worker_info

import dualplane as dp
from dualplane.data import cursor_of
from tests.support import augmentations
from tests.support.augmentations import Jitter, imported

WORKERS = [
    pytest.param({}, id="no-workers"),
    pytest.param({"num_workers": 2}, id="workers"),
    pytest.param({"num_workers": 2, "persistent_workers": True}, id="persistent"),
]


class Noisy:
    """Sample i is [i, a draw from each global generator]."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        draws = [random.gauss(0, 1), np.random.randn(), torch.randn(()).item()]
        return torch.tensor([index, *draws], dtype=torch.float64)


class NoisyInBatches(Noisy):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def make(dataset, rank=0, world_size=1, **options):
    return dp.ElasticLoader(SimpleNamespace(rank=rank, world_size=world_size), dataset, **options)


def make_all(dataset, world_size, **options):
    return [make(dataset, rank, world_size, **options) for rank in range(world_size)]


def values(batches):
    return [batch.tolist() for batch in batches]


def global_batches(loaders, steps=None):
    """Run the ranks for `steps` steps or to the epoch's end, and return each step's samples, stand-ins left out."""
    by_rank = []
    for loader in loaders:
        shares = [[]]
        for batch in loader:
            shares[-1] += batch.tolist() if loader.indices else []
            if loader.ends_step:
                shares.append([])
                if len(shares) - 1 == steps:
                    break
        by_rank.append(shares[:-1])
    return [list(itertools.chain(*step)) for step in itertools.zip_longest(*by_rank, fillvalue=[])]


def draws():
    return random.gauss(0, 1), np.random.randn(), torch.randn(()).item()


def seed_everything():
    random.seed(1)
    np.random.seed(1)
    torch.manual_seed(1)


layouts = st.fixed_dictionaries(
    {
        "global_batch_size": st.integers(1, 12),
        "max_batch_size": st.none() | st.integers(1, 4),
        "drop_last": st.booleans(),
        "shuffle": st.booleans(),
        "pad": st.booleans(),
    }
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(size=st.integers(0, 30), world_size=st.integers(1, 5), options=layouts)
def test_every_layout_gives_one_ranks_global_batches(size, world_size, options):
    expected = values(make(range(size), **{**options, "max_batch_size": None}))
    kept = size - size % options["global_batch_size"] if options["drop_last"] else size
    assert len(set(itertools.chain(*expected))) == sum(map(len, expected)) == kept

    loaders = make_all(range(size), world_size, **options)
    assert global_batches(loaders) == expected
    ends = []
    for loader in loaders:
        seen = [(len(batch), loader.ends_step, loader.weight) for batch in loader]
        assert len(seen) == len(loader)
        assert all(1 <= count <= (options["max_batch_size"] or size) for count, _, _ in seen)
        assert loader.epoch == 2
        ends.append([end for _, end, _ in seen])
    assert not options["pad"] or all(end == ends[0] for end in ends)


@pytest.mark.parametrize(("world_size", "max_batch_size"), [(1, None), (3, None), (5, None), (2, 1), (2, 3)])
def test_weights_give_the_mean_over_the_global_batch(world_size, max_batch_size):
    expected = [batch.double().mean().item() for batch in make(range(16), global_batch_size=7)]
    means = [0.0] * 3
    for loader in make_all(range(16), world_size, global_batch_size=7, max_batch_size=max_batch_size):
        step = 0
        for batch in loader:
            means[step] += batch.double().mean().item() * loader.weight / world_size
            step += loader.ends_step
    assert means == pytest.approx(expected, abs=1e-12)


def test_a_rank_with_no_share_gets_a_stand_in_or_nothing():
    padded = make(range(4), rank=2, world_size=3, global_batch_size=3, shuffle=False)
    assert [(batch.tolist(), padded.indices, padded.weight) for batch in padded] == [([2], [2], 1.0), ([3], [], 0.0)]
    assert values(make(range(4), rank=2, world_size=3, global_batch_size=3, shuffle=False, pad=False)) == [[2]]


def test_the_order_depends_on_seed_and_epoch_and_never_changes():
    loader = make(range(8), global_batch_size=8)
    first, second = values(loader), values(loader)
    assert first == [[4, 1, 3, 7, 0, 5, 6, 2]]  # saved positions refer to it
    assert second != first
    for seed in (1, -1, 2**32, 2**70):
        assert values(make(range(8), global_batch_size=8, seed=seed)) not in (first, second)
    assert values(make(range(8), global_batch_size=8, seed=np.int64(0))) == first


@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("dataset", [Noisy(10), Subset(Noisy(20), range(10)), NoisyInBatches(10)])
def test_augmentations_do_not_depend_on_ranks_or_workers(dataset, options):
    alone = [make(Noisy(10), global_batch_size=7)]
    loaders = make_all(dataset, 2, global_batch_size=7, max_batch_size=3, **options)
    for _ in range(2):
        assert global_batches(loaders) == global_batches(alone)


def test_draws_differ_by_sample_epoch_seed_and_generator():
    loaders = [make(Noisy(10), global_batch_size=10, seed=seed) for seed in (0, 1)]
    drawn = torch.cat([batch[:, 1:] for loader in loaders for _ in range(2) for batch in loader])
    assert drawn.unique().numel() == 120


@pytest.mark.parametrize("options", WORKERS)
def test_the_global_generators_are_left_alone(options):
    seed_everything()
    expected = [draws() for _ in range(4)]
    seed_everything()
    loader = make(NoisyInBatches(9), global_batch_size=3, collate_fn=lambda samples: draws(), **options)
    assert [*(draws() for _ in loader), draws()] == expected


def test_a_random_collate_fn_gives_the_same_with_and_without_workers():
    def mix(samples):
        return {"samples": tuple(samples), "mix": draws()}

    batches = list(make(range(9), global_batch_size=3, collate_fn=mix))
    assert list(make(range(9), global_batch_size=3, collate_fn=mix, num_workers=2)) == batches
    assert len({batch["mix"] for batch in batches}) == 3
    assert type(batches[0]["samples"]) is tuple


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: Subset(dataset, range(6))])
def test_getitems_reads_a_batch_in_one_call(wrap):
    calls = []

    class Table:
        def __len__(self):
            return 6

        def __getitems__(self, indices):
            calls.append(indices)
            return indices

    assert values(make(wrap(Table()), global_batch_size=4, shuffle=False)) == calls == [[0, 1, 2, 3], [4, 5]]


def test_getitems_may_return_a_finished_batch():
    class Collated(Noisy):
        def __getitems__(self, indices):
            return torch.tensor(indices) + torch.rand(len(indices)) / 2

    first, again = (values(make(Collated(4), global_batch_size=4, collate_fn=lambda batch: batch)) for _ in range(2))
    assert first == again
    assert sorted(map(int, first[0])) == [0, 1, 2, 3]


def resize_in_worker(worker_id):
    get_worker_info().dataset.size = 100 + worker_id


class Sizes(Noisy):
    def __getitem__(self, index):
        return self.size


def test_worker_init_fn_sees_the_users_dataset():
    loader = make(Sizes(2), global_batch_size=1, num_workers=2, worker_init_fn=resize_in_worker)
    assert values(loader) == [[100], [101]]


@pytest.mark.long
def test_spawned_workers():
    loader = make(range(5), global_batch_size=2, num_workers=1, multiprocessing_context="spawn")
    assert values(loader) == values(make(range(5), global_batch_size=2))


@pytest.mark.parametrize("options", WORKERS)
def test_resuming_after_four_of_eight_gives_the_other_four(options):
    loaders = make_all(range(8), 2, global_batch_size=2, **options)
    before = global_batches(loaders, steps=2)
    resumed = make_all(range(8), 2, global_batch_size=2, **options)
    for loader in resumed:
        loader.load_state_dict(loaders[0].state_dict())
    assert sorted(itertools.chain(*before, *global_batches(resumed))) == list(range(8))


def test_resizing_keeps_batches_and_augmentations():
    state, seen = make(Noisy(23), global_batch_size=5, seed=7).state_dict(), []
    for world_size, steps in [(2, 1), (3, 2), (1, None)]:
        loaders = make_all(Noisy(23), world_size, global_batch_size=5, max_batch_size=2, seed=world_size)
        for loader in loaders:
            loader.load_state_dict(state)
        seen += global_batches(loaders, steps)
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
    assert seen == values(make(Noisy(23), global_batch_size=5, seed=7))


def test_another_batch_size_finishes_the_epoch():
    loader, resumed = make(range(20), global_batch_size=3), make(range(20), global_batch_size=8)
    before = values(itertools.islice(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    after = values(resumed)
    assert list(map(len, after)) == [8, 6]
    assert sorted(itertools.chain(*before, *after)) == list(range(20))


@pytest.mark.parametrize("options", WORKERS)
def test_iterating_goes_on_after_a_break(options):
    loader = make(range(12), global_batch_size=4, max_batch_size=2, **options)
    first = iter(loader)
    seen = [next(first), *itertools.islice(loader, 2), next(first), *loader]
    assert values(seen) == values(make(range(12), global_batch_size=2))
    assert loader.epoch == 1


def test_a_state_from_the_last_batch_gives_an_empty_pass():
    loader, resumed = make(range(4), global_batch_size=2), make(range(4), global_batch_size=2)
    for _ in loader:
        assert loader.epoch == 0
        resumed.load_state_dict(loader.state_dict())
    assert (resumed.epoch, values(resumed), resumed.epoch) == (0, [], 1)
    assert values(resumed) == values(loader)


@pytest.mark.parametrize("options", WORKERS)
def test_a_running_iteration_follows_a_loaded_state(options):
    loader = make(range(6), global_batch_size=1, shuffle=False, **options)
    seen = []
    for batch in loader:
        seen.append(batch.item())
        if len(seen) == 2:
            saved = loader.state_dict()
        if len(seen) in (4, 8):
            loader.load_state_dict(saved)
    assert seen == [0, 1, 2, 3, 2, 3, 4, 5, 2, 3, 4, 5]
    assert loader.epoch == 1


def test_a_state_from_the_middle_of_a_step_redoes_the_step():
    loader = make(range(8), global_batch_size=4, max_batch_size=2, shuffle=False)
    assert values(itertools.islice(loader, 3)) == [[0, 1], [2, 3], [4, 5]]
    assert not loader.ends_step
    loader.load_state_dict(loader.state_dict())
    assert values(loader) == [[4, 5], [6, 7]]


def take_exactly(loader):
    return [batch for _, batch in zip(range(len(loader)), loader, strict=False)]


def take_with_next(loader):
    loader.held = iter(loader)  # alive until the next one has been made, as in Lightning
    return [next(loader.held) for _ in range(len(loader))]


@pytest.mark.parametrize("take", [take_exactly, take_with_next, lambda loader: itertools.islice(loader, len(loader))])
@pytest.mark.parametrize(("size", "rank"), [(8, 0), (7, 1), (2, 0)])
def test_a_loop_that_never_asks_beyond_the_last_batch_gets_whole_epochs(take, size, rank):
    loader, usual = (make(range(size), rank, 2, global_batch_size=2, pad=False) for _ in range(2))
    for epoch in range(4):
        assert values(take(loader)) == values(usual)
        assert loader.epoch == epoch + (take is not take_with_next)


def test_zipped_loaders_stay_paired_through_a_resume_at_any_batch():
    def run(loaders, saved):
        pairs = []
        while loaders[0].epoch < 3:
            for first, second in zip(*loaders, strict=False):
                pairs.append((first.tolist(), second.tolist()))
                saved.append([loader.state_dict() for loader in loaders])
        return pairs

    whole = run([make(range(8), global_batch_size=2) for _ in range(2)], saved := [])
    assert len(whole) == 12 and all(first == second for first, second in whole)
    for done, states in enumerate(saved, 1):
        loaders = [make(range(8), global_batch_size=2) for _ in range(2)]
        for loader, state in zip(loaders, states, strict=True):
            loader.load_state_dict(state)
        assert run(loaders, []) == whole[done:]


def test_an_iterator_of_an_earlier_pass_stays_ended():
    loader = make(range(4), global_batch_size=2)
    old = iter(loader)
    next(old), next(old)
    new = iter(loader)
    assert list(old) == [] and loader.epoch == 1
    assert len(list(new)) == 2 and list(new) == [] and loader.epoch == 2


@pytest.mark.parametrize("size", [2, 8])
def test_a_peek_takes_nothing_from_the_loop(size):
    loader, usual = (make(range(size), global_batch_size=2) for _ in range(2))
    for epoch in range(2):
        peeked = next(iter(loader))
        assert loader.epoch == epoch
        batches = values(loader)
        assert batches == values(usual) and batches[0] == peeked.tolist()


@pytest.mark.parametrize("use", [lambda loader: loader.weight, dp.ElasticLoader.state_dict])
def test_a_batch_that_is_weighed_or_committed_was_no_peek(use):
    loader, usual, seen = make(range(8), global_batch_size=2), make(range(8), global_batch_size=2), []
    for _ in range(8):
        seen.append(next(iter(loader)))
        use(loader)
    assert values(seen) == values(usual) + values(usual)


def test_a_peek_from_inside_a_loop_takes_nothing_from_it():
    loader = make(range(8), global_batch_size=2, shuffle=False)
    for _ in range(2):
        pairs = []
        for batch in loader:
            peeked = next(iter(loader))
            pairs.append((batch[0].item(), peeked[0].item()))
        assert pairs == [(0, 2), (2, 4), (4, 6), (6, 0)]


def test_a_loop_that_weighs_may_skip_the_steps_around_a_stand_in():
    for loader in make_all(range(5), 2, global_batch_size=2):
        assert [loader.weight for step, _ in enumerate(loader) if step == 0] == [1]


def test_neither_is_a_loop_of_one_batch_nor_a_run_of_peeks():
    loader, seen = make(range(8), global_batch_size=2, shuffle=False), []
    for batch in loader:
        seen.append(batch)
        break
    seen += [next(iter(loader)) for _ in range(4)]
    assert [batch[0].item() for batch in seen] == [0, 2, 4, 6, 0]


def test_a_run_begins_at_the_first_batch_that_was_only_looked_at():
    loader = make(range(8), global_batch_size=2, shuffle=False)
    next(iter(loader)), list(itertools.islice(loader, 3))
    cursor_of(loader).begin_run()
    assert loader.state_dict()["position"] == 0
    assert [loader.weight for _ in itertools.islice(loader, 2)] == [1, 1]
    next(iter(loader))
    cursor_of(loader).begin_run()
    assert values(loader) == [[4, 5], [6, 7]]


def test_a_half_done_step_goes_on_only_if_it_is_cut_as_before():
    options = {"global_batch_size": 7, "max_batch_size": 2, "shuffle": False}
    loaders = make_all(range(14), 2, **options)
    for loader in loaders:
        assert (
            len([loader.weight for _ in itertools.islice(loader, 2)]) == 2 and cursor_of(loader).partial_step() is None
        )
        assert len([loader.weight for _ in itertools.islice(loader, 1)]) == 1
    state, half = loaders[0].state_dict(), cursor_of(loaders[0]).partial_step()
    assert half == cursor_of(loaders[1]).partial_step()
    for world_size, change, expected in [
        (2, {}, [9, 10, 13]),
        (2, {"max_batch_size": 3}, [9, 10, 13]),
        (2, {"max_batch_size": 1}, None),
        (2, {"global_batch_size": 6}, None),
        (2, {"global_batch_size": 8, "drop_last": True}, None),
        (3, {}, None),
    ]:
        resumed = make_all(range(14), world_size, **options | change)
        for loader in resumed:
            loader.load_state_dict(state)
            assert cursor_of(loader).continue_step(half) is (expected is not None)
            assert (loader.state_dict(), cursor_of(loader).partial_step()) == (state, expected and half)
        assert expected is None or global_batches(resumed) == [expected]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("size", "max_batch_size", "given"), [(5, None, 1), (1, None, 1), (3, 1, 1)])
def test_a_loop_that_would_count_a_stand_in_is_refused_on_every_rank(rank, size, max_batch_size, given):
    seen = []
    with pytest.raises(dp.DualplaneError, match="pad=False"):
        seen.extend(make(range(size), rank, 2, global_batch_size=4, max_batch_size=max_batch_size))
    assert len(seen) == given


def test_a_loop_with_no_stand_in_need_not_read_the_weight():
    for dataset, options in [([0, 0, 0, 0, 100], {"pad": False}), ([0, 0, 0, 0, 0, 100], {})]:
        batches = [batch for loader in make_all(dataset, 2, global_batch_size=4, **options) for batch in loader]
        assert sorted(torch.cat(batches).tolist()) == dataset


MODULE_GENERATOR = np.random.default_rng(5)


def draw_from_the_module():
    return MODULE_GENERATOR.random()


class SelfSeeded:
    """Sample i is a draw from a generator in each place where a dataset may keep one."""

    shared = random.Random(5)
    lazy = None

    def __init__(self):
        self.own, closed = np.random.default_rng(5), np.random.RandomState(5)
        self.transforms = [
            SimpleNamespace(draw=np.random.default_rng(5).random),
            SimpleNamespace(draw=lambda: closed.rand()),
            SimpleNamespace(draw=functools.partial(torch.rand, (), generator=torch.Generator().manual_seed(5))),
        ]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        drawn = [self.own.random(), self.shared.random(), draw_from_the_module()]
        self.lazy = self.lazy or np.random.default_rng(5)
        drawn += [augmentations.named(), imported(), Jitter.generator.random(), self.lazy.random()]
        return torch.tensor(drawn + [float(each.draw()) for each in self.transforms], dtype=torch.float64)


class SelfSeededInBatches(SelfSeeded):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize("cls", [SelfSeeded, SelfSeededInBatches])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_datasets_own_generators_are_seeded_too(cls, workers):
    dataset = cls()
    loaders = make_all(Subset(dataset, range(4)), 2, global_batch_size=4, num_workers=workers)
    alone = [make(Subset(SelfSeeded(), range(4)), global_batch_size=4)]
    epochs = [global_batches(loaders) for _ in range(2)]
    assert epochs == [global_batches(alone) for _ in range(2)]
    assert torch.tensor(epochs, dtype=torch.float64).unique().numel() == 8 * 10
    assert dataset.own.random() == np.random.default_rng(5).random()


def test_a_failed_read_keeps_the_position_and_the_generators():
    class Flaky(Noisy):
        broken = 3

        def __getitem__(self, index):
            if index == self.broken:
                raise OSError("unreadable")
            return index

    dataset = Flaky(6)
    loader, before = make(dataset, global_batch_size=2, shuffle=False), torch.get_rng_state()
    with pytest.raises(OSError, match="unreadable"):
        list(loader)
    assert torch.equal(torch.get_rng_state(), before)
    dataset.broken = None
    assert values(loader) == [[2, 3], [4, 5]]


def test_a_stray_stop_iteration_does_not_end_the_epoch():
    class Exhausted(Noisy):
        def __getitem__(self, index):
            return next(iter(()))

    loader = make(Exhausted(4), global_batch_size=2)
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(loader)
    assert loader.epoch == 0


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_end_without_the_garbage_collector(persistent):
    gc.disable()
    try:
        others = set(multiprocessing.active_children())
        loader = make(range(50), global_batch_size=1, num_workers=2, persistent_workers=persistent)
        next(iter(loader))
        assert len(set(multiprocessing.active_children()) - others) == 2 * persistent
        del loader
        assert set(multiprocessing.active_children()) <= others
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": 9}, "is for 9 samples .* has 8 samples"),
        ({"shuffle": False}, "shuffle=False, but"),
        ({"position": 9}, "not the state of an ElasticLoader"),
        ({"epoch": -1}, "not the state of an ElasticLoader"),
        ({"seed": None}, "not the state of an ElasticLoader"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    loader = make(range(8), global_batch_size=2)
    before = loader.state_dict()
    with pytest.raises(dp.StateError, match=message):
        loader.load_state_dict({**before, "epoch": 3, "seed": 5, **change})
    assert loader.state_dict() == before


@pytest.mark.parametrize(
    "options",
    [
        {"global_batch_size": 0},
        {"global_batch_size": 2.0},
        {"global_batch_size": True},
        {"max_batch_size": 0},
        {"seed": None},
        {"batch_size": 2},
        {"sampler": np.arange(3)},
        {"batch_sampler": [[0]]},
        {"generator": torch.Generator()},
        {"in_order": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=f"ElasticLoader.* {next(iter(options))}"):
        make(range(8), **{"global_batch_size": 2, **options})


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))

    def __len__(self):
        return 3


@pytest.mark.parametrize("dataset", [Stream(), iter(()), {1, 2}])
def test_a_stream_is_refused_with_the_remedy(dataset):
    with pytest.raises(dp.DualplaneError, match=r"map-style.*ElasticStream"):
        make(dataset, global_batch_size=2)


def test_a_dataset_that_changes_size_is_refused():
    dataset = [1, 2]
    loader = make(dataset, global_batch_size=2)
    dataset.append(3)
    with pytest.raises(ValueError, match="from 2 to 3 samples"):
        list(loader)


def test_dropping_every_sample_warns(caplog):
    with caplog.at_level(logging.WARNING, "dualplane"):
        assert len(make(range(3), global_batch_size=4, drop_last=True)) == 0
    assert "no batch to give" in caplog.text


def loads_pinned_batches(ctx):
    before = torch.cuda.get_rng_state()
    loader = make(Noisy(4), global_batch_size=2, pin_memory=True)
    assert [batch.is_pinned() for batch in loader] == [True, True]
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.gpu
def test_batches_are_pinned_and_the_cuda_generator_is_left_alone():
    dp.testing.spawn(loads_pinned_batches, 1, data_backend="gloo")


def fit(ctx, directory, steps, max_batch_size):
    """Train a float64 model until `steps` commits exist; return the samples used and the weights."""
    torch.manual_seed(0)
    model = dp.DDP(ctx, torch.nn.Linear(3, 1).double())
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    loader = dp.ElasticLoader(ctx, Noisy(16), global_batch_size=7, max_batch_size=max_batch_size)
    items = {"model": model, "optimizer": optimizer, "loader": loader}
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints(directory))
    state.sync()
    used = []
    while state.commits < steps:
        for batch in loader:
            ((model(batch[:, 1:]) - batch[:, :1]).square().mean() * loader.weight).backward()
            used += [(loader.epoch, index) for index in loader.indices]
            if loader.ends_step:
                optimizer.step()
                optimizer.zero_grad()
                state.commit()
                if state.commits == steps:
                    break
    return used, model.module.weight.detach()


def test_a_job_resumed_at_2_3_and_1_ranks_trains_as_one_process_does(tmp_path):
    [(_, expected)] = dp.testing.spawn(fit, 1, tmp_path / "alone", 9, None, device="cpu")
    used = []
    for world_size, steps in [(2, 2), (3, 6), (1, 9)]:
        results = dp.testing.spawn(fit, world_size, tmp_path / "resized", steps, 2, device="cpu")
        used += [sample for samples, _ in results for sample in samples]
    assert sorted(used) == list(itertools.product(range(3), range(16)))
    torch.testing.assert_close(results[0][1], expected, rtol=0, atol=1e-12)


def test_a_copy_has_a_position_of_its_own():
    loader = dp.ElasticLoader(SimpleNamespace(rank=0, world_size=1), range(4), global_batch_size=2, shuffle=False)
    twin = copy.copy(loader)
    assert [batch.tolist() for batch in twin] == [[0, 1], [2, 3]]
    assert (loader.epoch, twin.epoch) == (0, 1)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
