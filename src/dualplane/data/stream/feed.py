"""A stream's batches from a position on: read, agree, even out, collate.

Every rank makes the same collectives in the same calls of `__next__`, since each choice rests on what all have been
told. One round of them serves as many steps as some milliseconds of reading give.
"""

import copy
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import default_collate

from dualplane import _torch
from dualplane.context import CommContext
from dualplane.data.fetcher import Fetcher
from dualplane.data.generators import Generators
from dualplane.data.lockstep import Count, Lockstep, gather_or_raise
from dualplane.data.plain import is_plain_collate
from dualplane.data.plan import Loaded, Position, Task
from dualplane.data.stream.exchange import Exchange
from dualplane.data.stream.fingerprints import Fingerprints
from dualplane.data.stream.merge import Merge, SplitNews, StreamPlan, Stretch
from dualplane.data.stream.reader import Chunks, Opening
from dualplane.data.stream.shards import Shards
from dualplane.data.stream.sharing import is_even, share_out
from dualplane.data.stream.splits import OwnSplits
from dualplane.errors import DualplaneError, MismatchError, raise_if_interruption
from dualplane.formatting import disagreement, ranks_by_value
from dualplane.system.collector import uncollected

_log = logging.getLogger("dualplane")

_CHUNK_SAMPLES = 16384  # the most for all of a rank's splits together, unless that is too few for each
_SPLIT_SAMPLES = 256
_COLLATE_SECONDS = 0.02
_GROWTH = 8

_ITERATE_TOGETHER = (
    "Every rank must iterate an ElasticStream. For some ranks alone, make the stream on a context from ctx.split."
)
_OWN_ORDER = "It orders and shares out the samples itself. To choose samples, filter them in read."
_REFUSED_OPTIONS = {
    "sampler": _OWN_ORDER,
    "batch_sampler": _OWN_ORDER,
    "shuffle": "Give shuffle_buffer, the number of samples to shuffle among.",
    "drop_last": "An epoch's last global batch may be short, and stream.weight allows for that.",
    "pad": "Every rank takes equally many steps. To evaluate, skip the batches whose stream.weight is 0.",
}


class StreamSource:
    """What a stream's feeds have in common, and the latest feed, which a loop after a `break` goes on with."""

    def __init__(self, ctx: CommContext, shards: Shards, count: Count | None, options: dict[str, Any]) -> None:
        self.ctx = ctx
        self.shards = shards
        self.count = count
        self.collate: Callable[[list[Any]], Any] = options.pop("collate_fn", None) or default_collate
        self.pins = options.pop("pin_memory", False) and ctx.device.type != "cpu"
        for name, as_it_is in {"shuffle": False, "drop_last": False, "pad": True}.items():
            if options.get(name) is as_it_is:
                del options[name]
        self._options = options
        self._start()

    def __copy__(self) -> "StreamSource":
        twin = object.__new__(StreamSource)
        vars(twin).update(vars(self))
        twin._start()
        return twin

    def _start(self) -> None:
        self.fetcher = Fetcher("ElasticStream", Chunks(self.shards), self._options, _REFUSED_OPTIONS)
        self.openings = itertools.count()
        self._feed: Feed | None = None

    def fetch(self, fingerprints: Fingerprints, plan: StreamPlan, position: Position) -> Iterator[Loaded]:
        # After a rollback, some ranks may find their feed at the position, and others not.
        goes_on = self._feed is not None and self._feed.goes_on_from(plan, position)
        try:  # Unlike an all_gather, this matches no call that the program makes on a rank which does not iterate.
            votes = self.ctx.all_reduce({"iter(ElasticStream)": int(goes_on)}, op="min")
        except MismatchError as error:
            raise_if_interruption(error)
            raise MismatchError(f"{error}\n{_ITERATE_TOGETHER}", error.ranks) from None
        own = f"epoch {position.epoch}, sample {position.samples}, micro-batch {position.micro_batches}"
        sides = self.ctx.all_gather(f"{own} of {fingerprints.summary}")
        if len(set(sides)) > 1:
            remedy = "Every rank must take the same batches of the same stream, and load the same state."
            raise disagreement("the position of an ElasticStream", ranks_by_value(sides), remedy)
        if self._feed is None or not all(votes.values()):
            self._feed = None  # Its workers end before the next one's start.
            fingerprints.renew_unreadable()
            self._feed = Feed(self, fingerprints, plan, position)
        return self._feed


class Feed:
    """The iterator over the rest of an epoch. It does not refer to its source: a cycle would keep workers alive."""

    def __init__(self, source: StreamSource, fingerprints: Fingerprints, plan: StreamPlan, position: Position) -> None:
        self._ctx = source.ctx
        self._shards = source.shards
        self._collate = source.collate
        self._pins = source.pins
        self._fingerprints = fingerprints
        self._plan = plan
        self._position: Position | None = position  # of the next batch. None after an error, and after the end.
        self._planned = position._replace(micro_batches=0)  # after the steps that have been worked out
        self._skipped = position.micro_batches  # A half-done step is loaded whole, since all of its tokens count.

        bookmark = plan.bookmark(position)
        own = range(plan.rank, plan.splits, plan.world_size)
        counts = plan.shard_counts()
        places = {at: (bookmark.finished[at], bookmark.offsets[at]) for at in own if bookmark.finished[at] < counts[at]}
        self._opening = Opening(next(source.openings), plan, position.epoch, places)
        self._dealt = plan.deal(position.epoch)
        self._merge = Merge(plan, bookmark)
        self._reading = OwnSplits(source.fetcher, self._opening)
        self._stride = 1
        self._failures: dict[int, str] = {}  # by split
        self._exchange = Exchange(source.ctx, source.shards, self._opening)

        self._lockstep = Lockstep(source.ctx, source.count)
        self._generators: Generators | None = None  # those of `collate_fn`, once it has run
        self._steps: deque[list[Task]] = deque()
        self._steps_at_once = 1
        self._batches: deque[Loaded] = deque()

    def goes_on_from(self, plan: StreamPlan, position: Position) -> bool:
        return plan == self._plan and self._position is not None and self._position[:3] == position[:3]

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Loaded:
        if not self._batches:
            self._position = None
            try:
                if self._stride > self._merge.quota():  # Samples come by the thousand, and most die within this call.
                    uncollected(self._load)()
                else:
                    self._load()
            except BaseException:
                self._reading.close()
                raise
        loaded = self._batches.popleft()
        self._position = loaded[0].then
        return loaded

    def _load(self) -> None:
        """Collate some steps. Raises StopIteration at the end of the epoch."""
        self._lockstep.raise_if_failed()
        if not self._steps:
            self._plan_steps(self._next_stretch())
        steps = [self._steps.popleft() for _ in range(min(self._steps_at_once, len(self._steps)))]
        if is_plain_collate(self._collate):
            batches = self._lockstep.load(map(partial(self._collate_step, None), steps))
        else:
            generators = self._generators or self._find_collate_generators()
            with generators.restored():
                batches = self._lockstep.load(map(partial(self._collate_step, generators), steps))
            self._generators = self._generators or self._find_collate_generators()
        self._steps_at_once = _adapt(self._steps_at_once, self._lockstep.seconds / len(steps) / _COLLATE_SECONDS)
        self._batches.extend(batches[self._skipped :])
        self._skipped = 0
        if not self._batches:  # A half-done step has become shorter, with the repair of its shard.
            self._load()

    def _next_stretch(self) -> Stretch:
        merge = self._merge
        while True:
            read = partial(self._reading.read, merge.wanted(), max(self._stride, merge.quota()))
            known, costs, news = zip(*gather_or_raise(self._ctx, read, "run its workers"), strict=True)
            for one in itertools.chain(*news):
                self._learn(SplitNews(*one))
            most = max(_CHUNK_SAMPLES // max(-(-merge.open_splits() // self._plan.world_size), 1), _SPLIT_SAMPLES)
            if any(costs):
                self._stride = min(_adapt(max(self._stride, merge.quota()), max(costs)), most)
            if stretch := merge.advance(min(known)):
                return stretch
            if merge.blocker is None:
                if not self._planned.samples:
                    _log.warning("ElasticStream has no batch to give: its %d shards are empty", len(self._shards))
                raise StopIteration
            if merge.blocker in self._failures:
                raise self._unreadable(merge.blocker)

    def _learn(self, news: SplitNews) -> None:
        self._merge.learn(news)
        if news.failure:
            self._failures[news.split] = news.failure
            self._fingerprints.mark_unreadable(self._last_shard(news.split))

    def _last_shard(self, split: int) -> int:
        return self._dealt[split][self._merge.last_shard(split)]

    def _unreadable(self, split: int) -> DualplaneError:
        rank = split % self._plan.world_size
        return DualplaneError(
            f"ElasticStream cannot read {self._shards.name(self._last_shard(split))}. The position is kept: repair "
            f"the shard, and iterate again or restart. Rank {rank} had:\n{self._failures[split]}",
            [rank],
        )

    def _plan_steps(self, stretch: Stretch) -> None:
        plan = self._plan
        total = sum(stretch.counts)
        ends = [*range(plan.global_batch_size, total, plan.global_batch_size), total]
        samples = self._reading.take(stretch)
        if is_even(stretch, plan.global_batch_size, plan.world_size):
            sizes = [(end - start) // plan.world_size for start, end in itertools.pairwise([0, *ends])]
        else:
            order = stretch.order()
            shares = share_out(order % plan.world_size, plan.global_batch_size, plan.world_size)
            sizes = shares.sizes[:, plan.rank].tolist()
            if shares.has_moves:
                samples = self._exchange.move(stretch, order, shares, samples)
        epoch, first, _, _ = start = self._planned
        at = 0
        for done, size in zip(ends, sizes, strict=True):
            end = Position(epoch, first + done, 0, partial(stretch.bookmark, done))
            pieces = plan.cut(samples[at : at + size], end.samples - start.samples)
            self._steps.append(plan.step(start, end, pieces, samples[at]))
            at += size or 1
            start = end
        self._planned = start

    def _find_collate_generators(self) -> Generators:
        return Generators(self._plan.seed, self._opening.epoch, {"collate": self._collate})

    def _collate_step(self, generators: Generators | None, tasks: list[Task]) -> list[Loaded]:
        if generators is not None and tasks[-1].is_stand_in and len(tasks) > 1:
            for task in tasks[1:]:  # The function may change the sample that a stand-in repeats.
                task.indices = _copy_of(task.indices) if task.is_stand_in else task.indices
        step = []
        for task in tasks:
            if generators is not None:
                generators.seed(("batch", task.start, self._plan.rank, task.then.micro_batches))
            try:
                batch = self._collate(task.indices)
            except StopIteration as error:  # the loop would take it for the end of the epoch
                raise RuntimeError("collate_fn raised StopIteration") from error
            task.indices = []
            step.append((task, _torch.pin_batch(batch) if self._pins else batch))
        return step


def _adapt(amount: int, cost: float) -> int:
    """The next amount to do at once, given the part of the budget that one unit has cost."""
    return max(int(min(amount * _GROWTH, 1 / max(cost, 1e-6))), 1)


def _copy_of(samples: list[Any]) -> list[Any]:
    try:
        return copy.deepcopy(samples)
    except Exception as error:
        raise_if_interruption(error)
        return samples
