"""The exceptions that dualplane raises, and how their messages name ranks."""

from __future__ import annotations

from collections.abc import Iterable


class DualplaneError(RuntimeError):
    """Base of every dualplane error. `ranks` holds the ranks to blame, if there are any."""

    _culprits: tuple[str, ...] = ()  # the processes behind `ranks`, by which another context can find its own ranks

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: tuple[int, ...] = tuple(sorted(ranks))


class EncodeError(DualplaneError):
    """A rank's value cannot be sent. Every rank of the call raises it, and the context stays usable."""


class DecodeError(DualplaneError):
    """This rank cannot rebuild what it received. The context stays usable."""


class MismatchError(DualplaneError):
    """Ranks disagree on what to do. Every rank of the call raises it, and the context stays usable."""


class RemoteError(DualplaneError):
    """A peer failed with an exception, whose traceback is in the message. The context is closed."""


class PeerLostError(DualplaneError):
    """A peer died or left. The context is closed."""


class CommTimeoutError(DualplaneError, TimeoutError):
    """Some ranks did not come in time. The context is closed."""


class StateError(DualplaneError):
    """Saved state is unusable or does not fit. Nothing was loaded, and the context stays usable."""


class UsageError(DualplaneError, ValueError):
    """An argument, an option or a launcher variable is wrong in a way that one process can see alone."""


def name_ranks(ranks: Iterable[int], most: int = 6) -> str:
    """Write ranks as `rank 1` or `ranks 0, 2-999`, with at most `most` runs spelled out."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:most])
    if len(runs) > most:
        text += f" and {sum(map(len, runs[most:]))} more"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"
