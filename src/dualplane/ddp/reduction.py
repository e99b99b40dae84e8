"""Averaging the gradients of one backward, in whatever order they come, and however often."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from dualplane.ddp.buckets import Bucket, GradBucket, make_buckets
from dualplane.ddp.parameters import ParameterTracker
from dualplane.ddp.traffic import GradientTraffic
from dualplane.memory import pages

_FAR = 2**30  # beyond any rank or count

Hook = Callable[[GradBucket], Future[Any]]


class BucketLayout:
    """The buckets for one version of a module's parameters. Parameters are known by their ids."""

    def __init__(self, buckets: list[Bucket], parameters: ParameterTracker) -> None:
        self.buckets = buckets
        self.version = parameters.version
        self.named = parameters.named
        self.sparse = parameters.sparse
        self.places = {id(each): number for number, bucket in enumerate(buckets) for each in bucket.parameters}
        self.viewed = {key for key, number in self.places.items() if buckets[number].as_views}  # `.grad` is a view
        self.is_free = True  # no reduction is using the buckets, and none has left them in flight
        self.is_compared = False  # ranks have compared their use of it
        self.unused: set[int] = set()  # those for which no rank had a gradient, when they last did
        self._is_large = any(bucket.is_large and not bucket.as_views for bucket in buckets)
        self._anchor: torch.UntypedStorage | None = None

    def keep_pages(self) -> None:
        """Or `zero_grad` would hand the gradients' pages to the system, and each backward fault them in again."""
        if self._is_large:
            gradients = (parameter.grad for bucket in self.buckets for parameter in bucket.parameters)
            storages = [each.untyped_storage() for each in gradients if each is not None and not each.is_sparse]
            self._anchor = pages.highest_on_heap(storages if self._anchor is None else [self._anchor, *storages])


class BackwardReduction:
    """The averaging of one backward's gradients. A bucket leaves once it is full, and the last when the backward ends.

    A gradient that never came, or came again after its bucket had left, makes the backward irregular. The last bucket
    tells every rank of that, and they then compare. Averaging what is already an average changes nothing, so it
    does not matter what the gradients held before.

    Args:
        ranks: The number to divide by. A hook divides by itself.
        is_shadow: This rank has no batch. It sends zeros, and leaves its gradients alone.
    """

    def __init__(
        self, traffic: GradientTraffic, label: str, layout: BucketLayout, hook: Hook | None, ranks: int, is_shadow: bool
    ) -> None:
        self.layout = layout
        self.arrivals: dict[int, None] = {}  # in the order of each one's last gradient
        self.late: set[int] = set()  # those whose `.grad` has more than their bucket took
        self.lowest_rank: int | None = None  # of those that ran the backward, once the ranks have compared
        self.skips_differ = False  # likewise
        self._comm = traffic.comm
        self._traffic = traffic
        self._label = label
        self._hook = hook
        self._ranks = ranks
        self._scale = 1 if hook else 1 / ranks
        self._is_shadow = is_shadow
        self._missing = [len(bucket.parameters) for bucket in layout.buckets]
        self._absent: set[int] = set()  # those whose places hold zeros
        self._summed_in_place: set[int] = set()
        self._sent = 0
        self._futures: list[Future[Any]] = []
        layout.is_free = False
        traffic.begin_backward()

    def add(self, parameter: Tensor) -> None:
        """Note that a parameter's gradient has come, or never will."""
        key = id(parameter)
        number = self.layout.places.get(key, -1)
        if number < self._sent:
            self.late.add(key)
            return
        if key not in self.arrivals:
            self._missing[number] -= 1
        self.arrivals[key] = self.arrivals.pop(key, None)  # to the end
        while not self._missing[self._sent] and self._sent < len(self._missing) - 1:
            self._send_next()

    def finish(self, skips: int | None) -> None:
        """Leave the averages in `.grad`. This rank has skipped `skips` steps before it, or None if it cannot tell."""
        layout = self.layout
        while self._sent < len(layout.buckets) - 1:
            self._send_next()
        gradients = self._gradients(layout.buckets[-1])
        is_irregular = not layout.is_compared or skips != 0 or bool(self.late) or self._absent != layout.unused
        with self._comm.labelled(self._label):
            is_irregular = self._send_last(gradients, is_irregular)
            self._traffic.wait()
            for bucket, future in zip(layout.buckets, self._futures, strict=False):
                total = future.wait()
                bucket.receive(total if isinstance(total, Tensor) else total[0])
            late = self._reduce_late(self._compare_ranks(skips)) if is_irregular else []
        if not self._is_shadow:
            self._write_back(late)
        layout.is_free = True

    def _gradients(self, bucket: Bucket) -> list[Tensor | None]:
        gradients = [each.grad if each.requires_grad and not self._is_shadow else None for each in bucket.parameters]
        self._absent.update([id(each) for each, got in zip(bucket.parameters, gradients, strict=True) if got is None])
        return gradients

    def _send_next(self) -> None:
        number = self._sent
        bucket = self.layout.buckets[number]
        bucket.fill(self._scale, self._gradients(bucket))
        self._sent += 1
        with self._comm.labelled(f"{self._label}, bucket {number}"):
            if self._hook:
                self._run_hook(self._hook, number)
            else:
                self._traffic.start(bucket.flat)

    def _send_last(self, gradients: list[Tensor | None], flag: bool) -> bool:
        """Returns whether any rank has set `flag`. The backward is over, so it has no more use for the `gradients`."""
        bucket = self.layout.buckets[-1]
        # A tree of several levels would copy them all the same, and send shorter messages.
        if bucket.can_sum_in_place and not self._hook and self._comm.world.topology.is_flat:
            shares, self._summed_in_place = bucket.shares(gradients)
            bucket.flag.fill_(flag)
            self._traffic.sum_scaled([*shares, bucket.flag], self._scale)
            return bool(bucket.flag.item())
        bucket.fill(self._scale, gradients)
        if self._hook or bucket.flagged is None:
            flag = self._traffic.barrier(flag)
            if self._hook:
                self._run_hook(self._hook, self._sent)
            else:
                self._traffic.reduce(bucket.flat)
            return flag
        bucket.flag.fill_(flag)
        self._traffic.reduce(bucket.flagged)
        return bool(bucket.flag.item())

    def _run_hook(self, hook: Hook, number: int) -> None:
        buckets = self.layout.buckets
        bucket = GradBucket(buckets[number], number, number == len(buckets) - 1)
        self._futures.append(self._traffic.run_hook(lambda: hook(bucket)))

    def _compare_ranks(self, skips: int | None) -> list[str]:
        """Find out what was irregular, and return the names of the parameters that were late on any rank.

        It all takes one all-reduce with "max", in which a minimum goes negated, and a rank with no say sends -_FAR.
        """
        layout = self.layout
        rank = _FAR if self._is_shadow else self._comm.rank
        extremes = [-_FAR, -_FAR] if skips is None or self._is_shadow else [skips, -skips]
        used = [key not in self._absent or key in self.late for key in layout.places]
        late = [id(parameter) in self.late for parameter in layout.named.values()]
        highest = torch.tensor([-rank, skips is None, *extremes, *used, *late], dtype=torch.int32, device="cpu")
        self._comm.all_reduce(highest, "max")
        negated_rank, is_unsure, most, negated_fewest, *flags = highest.tolist()
        layout.is_compared = True
        layout.unused = layout.places.keys() - itertools.compress(layout.places, flags)
        self.lowest_rank = -negated_rank
        self.skips_differ = not is_unsure and most != -negated_fewest
        return list(itertools.compress(layout.named, flags[len(used) :]))

    def _reduce_late(self, names: list[str]) -> list[Bucket]:
        """These take no hook, whose state expects each bucket once."""
        buckets = make_buckets([names], self.layout.named, self.layout.sparse)
        for bucket in buckets:
            bucket.fill(1 / self._ranks, [None if self._is_shadow else each.grad for each in bucket.parameters])
            self._traffic.barrier()
            self._traffic.reduce(bucket.flat)
            self._traffic.wait()
        return buckets

    def _write_back(self, late: list[Bucket]) -> None:
        layout = self.layout
        skipped = layout.unused | self._summed_in_place
        for bucket in layout.buckets:
            bucket.write_back(skipped)
        for bucket in late:  # where `.grad` is a view, the late gradient was only the part that its bucket lacked
            bucket.write_back(layout.viewed)
            bucket.add_to_gradients(layout.viewed)
        layout.keep_pages()
