"""How a step's global batch is cut, and how it is cut anew for another number of ranks."""

from __future__ import annotations

from typing import NamedTuple

from dualplane.errors import StateError


class BatchLayout(NamedTuple):
    """The three factors of a global batch."""

    ranks: int  # Those that get different data.
    batch_size: int  # Of one rank's micro-batch.
    accumulation: int

    @property
    def samples(self) -> int:
        return self.ranks * self.batch_size * self.accumulation

    def __str__(self) -> str:
        return f"{self.samples} = {self.ranks} ranks x {self.batch_size} samples x {self.accumulation} micro-batches"


def keep_global_batch(asked: BatchLayout, asked_before: BatchLayout, samples: int, settings: str) -> BatchLayout:
    """The layout with which a run goes on. Its micro-batch is no larger than the script's, which is known to fit.

    Args:
        asked: What the script's settings give, on the present ranks.
        asked_before: What they gave in the start that made the commit.
        samples: The run's global batch.
        settings: The trainer's names for the batch size and the accumulation.

    Raises:
        StateError: The global batch cannot be kept.
    """
    if asked.samples == samples:
        return asked
    if samples % asked.ranks:
        sizes = [size for size in range(1, min(samples, 4 * asked.ranks) + 1) if samples % size == 0]
        raise StateError(
            f"this run has a global batch of {samples} samples, which {asked.ranks} ranks cannot share equally. Start "
            f"it on a number of ranks that divides {samples}, such as {', '.join(map(str, sizes[-5:]))}, or begin a "
            "new run in another checkpoint directory. Nothing is lost."
        )
    if asked[1:] != asked_before[1:] and asked.ranks == asked_before.ranks:
        raise StateError(
            f"this run has a global batch of {samples} samples, and the script now asks for {asked}. Set {settings} "
            f"so that it is {samples} again, or begin a new run in another checkpoint directory. Nothing is lost."
        )
    share = samples // asked.ranks
    batch_size = max(size for size in range(1, min(share, asked.batch_size) + 1) if share % size == 0)
    return BatchLayout(asked.ranks, batch_size, share // batch_size)
