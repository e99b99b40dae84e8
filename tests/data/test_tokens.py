"""`count=`, on both loaders: the gradient is that of the mean over the global batch's tokens."""

import itertools

import pytest
import torch

import dualplane as dp
from tests.data.support import at_size, three_ranks

KINDS = ["loader", "batches", "stream"]
SAMPLES = [[1.0] * 9, [11.0], [], [], [], [], [], [4.0, 8.0], [3.0], [5.0] * 3]  # as steps of three: 2, none, 5 and 5


def pad(samples):
    values = torch.zeros(len(samples), 9, dtype=torch.float64)
    for row, sample in zip(values, samples, strict=True):
        row[: len(sample)] = torch.tensor(sample)
    return values


def tokens(batch):
    return (batch > 0).sum()


def make(ctx, kind, samples=SAMPLES, size=3, **options):
    options = {"collate_fn": pad, "count": tokens} | options
    if kind == "stream":
        return dp.ElasticStream(ctx, [samples], global_batch_size=size, **options)
    if kind == "loader":
        return dp.ElasticLoader(ctx, samples, global_batch_size=size, shuffle=False, **options)
    return dp.ElasticLoader(ctx, samples, batches=lambda _: torch.arange(len(samples)).split(size), **options)


def gradients(ctx, kind, samples, size, max_batch_size):
    model = dp.DDP(ctx, torch.nn.Linear(1, 1, bias=False).double())
    loader = make(ctx, kind, samples, size, max_batch_size=max_batch_size)
    found = []
    for batch in loader:
        (model(batch[..., None]).sum() / max(tokens(batch), 1) * loader.weight).backward()
        if loader.ends_step:
            found.append(model.module.weight.grad.item())
            model.zero_grad()
    return found


@pytest.mark.parametrize("size", [1, 2, 3])
@three_ranks
def test_the_gradient_is_the_mean_over_tokens(ranks, size):
    for kind, max_batch_size in itertools.product(KINDS, [None, 1]):
        assert at_size(ranks, size, gradients, kind, SAMPLES[:2], 2, max_batch_size)[0] == pytest.approx([2.0])
        assert at_size(ranks, size, gradients, kind, SAMPLES, 3, max_batch_size)[0] == pytest.approx([2, 0, 5, 5])


def evaluate_alone(ctx, kind):
    """Each rank goes its own way: the loop makes no collective."""
    list(itertools.islice(make(ctx, kind, pad=False), ctx.rank))
    loader = make(ctx, kind, size=4, pad=False, max_batch_size=1)
    own = [(loader.indices, batch.sum().item() / max(tokens(batch).item(), 1) * loader.weight) for batch in loader]
    means = [0.0] * 3
    for [index], part in itertools.chain(*ctx.all_gather(own)):
        means[index // 4] += part / ctx.world_size
    return means


@pytest.mark.parametrize("kind", KINDS[:2])
@three_ranks
def test_without_padding_no_rank_waits_and_the_weights_hold(ranks, kind):
    assert ranks(evaluate_alone, kind)[0] == pytest.approx([2, 6, 4.5])


def fail_on_one_rank(ctx, kind, where, raised):
    whole = [(batch.tolist(), loader.weight) for loader in [make(ctx, kind)] for batch in loader]
    broken = [[4.0, 8.0]]

    def check(batch):
        if broken and batch[0, :2].tolist() in broken:
            raise raised("bad batch")
        return batch

    options = {"count": lambda batch: tokens(check(batch)), "collate_fn": lambda samples: check(pad(samples))}
    loader = make(ctx, kind, **{where: options[where]})
    seen = []
    with pytest.raises(Exception, match=r"bad batch|raised StopIteration") as caught:
        seen.extend((batch.tolist(), loader.weight) for batch in loader)
    assert len(seen) == 2 and loader.state_dict()["position"] == 6
    broken.clear()
    assert seen + [(batch.tolist(), loader.weight) for batch in loader] == whole
    return getattr(caught.value, "ranks", "own")


@pytest.mark.parametrize("kind", KINDS)
@three_ranks
def test_an_error_on_one_rank_is_raised_on_all_and_loses_nothing(ranks, kind):
    for where, raised in itertools.product(["count", "collate_fn"], [KeyError, StopIteration]):
        assert ranks(fail_on_one_rank, kind, where, raised) == [(1,), "own", (1,)]


def count_badly(ctx):
    for value in [None, "3", -1, float("nan"), torch.ones(2)]:
        with pytest.raises(ValueError, match="count must return"):
            list(make(ctx, "loader", count=lambda _, value=value: value))
    loader = make(ctx, "loader", SAMPLES[:3], count=lambda batch: tokens(batch).view(1).numpy())
    return [(loader.indices, loader.weight) for _ in loader]


@three_ranks
def test_a_count_is_one_number_and_a_batch_of_none_keeps_its_indices(ranks):
    assert ranks(count_badly) == [[([0], 2.7)], [([1], 0.3)], [([2], 0.0)]]


def fit(ctx, kind, directory, commits, rollback_at=None):
    """Train with a commit after every micro-batch, until there are `commits` of them or two epochs have ended."""
    torch.manual_seed(0)
    model = dp.DDP(ctx, torch.nn.Linear(1, 1).double())
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    loader = make(ctx, kind, size=5, max_batch_size=1)
    items = {"model": model, "optimizer": optimizer, "data": loader}
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints(directory))
    state.sync()
    while loader.epoch < 2 and state.commits != commits:
        for batch in loader:
            losses = (model(batch[..., None])[..., 0] - 1).square() * (batch > 0)
            (losses.sum() / max(tokens(batch), 1) * loader.weight).backward()
            if loader.ends_step:
                optimizer.step()
                optimizer.zero_grad()
            if state.commits == rollback_at:
                rollback_at = None
                state.rollback()
                continue
            state.commit()
            if state.commits == commits:
                break
    return model.module.weight.item()


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[pytest.mark.long] * (kind != "stream")) for kind in KINDS])
def test_commits_between_micro_batches_resume_at_any_size(tmp_path, kind):
    [expected] = dp.testing.spawn(fit, 1, kind, tmp_path / "alone", None, device="cpu")
    for size, commits, rollback_at in [(2, 1, None), (2, 5, 4), (3, None, 8)]:
        results = dp.testing.spawn(fit, size, kind, tmp_path / "resized", commits, rollback_at, device="cpu")
    assert results == pytest.approx([expected] * 3, abs=1e-12)


def iterate_on_rank_0_alone(ctx):
    loader = dp.ElasticLoader(ctx, SAMPLES, global_batch_size=3, collate_fn=pad, count=tokens)
    with pytest.raises(dp.MismatchError, match="a loader that all ranks iterate"):
        next(iter(loader)) if ctx.rank == 0 else ctx.all_gather("the program's own")
    return ctx.all_gather(ctx.rank)


@three_ranks
def test_the_counts_of_a_rank_that_iterates_alone_reach_no_call_of_the_others(ranks):
    assert ranks(iterate_on_rank_0_alone) == [[0, 1, 2]] * 3
