"""Three warm ranks that play every world size up to three."""

import itertools

from tests.support.setups import on

three_ranks = on("shm-3")

_contexts = {}


def at_size(ranks, size, fn, *args):
    """The results of `fn(ctx, *args)` on the first `size` ranks."""
    return ranks(_run_at_size, size, fn, args)[:size]


def _run_at_size(ctx, size, fn, args):
    if size < ctx.world_size and (ctx, size) not in _contexts:
        _contexts[ctx, size] = ctx.split(ctx.rank < size)
    return fn(_contexts.get((ctx, size), ctx), *args) if ctx.rank < size else None


def take_steps(ctx, loader, steps=None):
    """Each step's samples over all ranks, sorted, to the epoch's end at most. It checks the shares and the weights."""
    own = [[]]
    for batch in loader:
        own[-1].append((batch.tolist() if hasattr(batch, "tolist") else batch, loader.weight))
        if loader.ends_step:
            own.append([])
            if len(own) - 1 == steps:
                break
    batches = []
    for step in zip(*ctx.all_gather(own[:-1]), strict=True):
        assert len(set(map(len, step))) == 1
        shares = [[sample for batch, weight in share if weight for sample in batch] for share in step]
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
        batches.append(sorted(itertools.chain(*shares)))
        for batch, weight in itertools.chain(*step):
            assert weight == len(batch) * ctx.world_size / len(batches[-1]) or (not weight and batch[0] in batches[-1])
    return batches


def flat(batches):
    return sorted(itertools.chain(*batches))
