"""The Trainer's own state: its counters, its running loss, its control flags and its log history."""

import gzip
import json
import numbers
import statistics
from typing import Any

import torch

from dualplane.context import CommContext
from dualplane.integrations.hugging_face import private
from dualplane.integrations.run import Progress

_PLAIN_BYTES = 2**17  # Of the log history: about 1,000 entries.

# The fields of a TrainerState that the script sets at each start, and those that are kept elsewhere.
_NOT_KEPT = frozenset(
    {"logging_steps", "eval_steps", "save_steps", "train_batch_size", "num_train_epochs", "max_steps"}
    | {"is_local_process_zero", "is_world_process_zero", "log_history", "stateful_callbacks"}
)


def read_trainer(trainer: Any) -> Progress:
    return {
        "state": {name: _plain(value) for name, value in vars(trainer.state).items() if name not in _NOT_KEPT},
        "control": {name: bool(value) for name, value in vars(trainer.control).items()},
        "sums": private.read_sums(trainer),
        "flos": trainer.current_flos,
        "max_steps": trainer.state.max_steps,
    }


def write_trainer(trainer: Any, saved: Progress, *, keeps_stop: bool) -> None:
    """`keeps_stop` says whether a callback's request to stop still holds."""
    state = trainer.state
    vars(state).update(saved["state"])
    vars(trainer.control).update(saved["control"])
    private.write_sums(trainer, saved["sums"])
    trainer.current_flos = saved["flos"]
    has_stopped_early = keeps_stop and trainer.control.should_training_stop and state.global_step < saved["max_steps"]
    trainer.control.should_training_stop = has_stopped_early or state.global_step >= state.max_steps


def resize(old: list[Progress], rank: int, world_size: int) -> Progress:
    """A log gives the ranks' mean loss, and the sum of their operations."""
    own = old[rank if rank < len(old) else 0]
    if not own:
        return own
    loss = statistics.fmean(one["sums"]["loss"] for one in old)
    return own | {"sums": own["sums"] | {"loss": loss}, "flos": sum(one["flos"] for one in old) / world_size}


class LogHistory:
    """Rank 0's `log_history` as lines of JSON, which a commit copies without going through its entries again.

    The older lines are compressed into a tensor, which a commit copies much faster than bytes.
    """

    def __init__(self, saved: Progress) -> None:
        self._older: torch.Tensor | None = saved.get("older")
        self._lines: bytes = saved.get("lines", b"")
        self._count = 0
        self._last: list[dict[str, Any]] = []  # The entry that the last line was made from, if there is one.

    def restore(self, entries: list[dict[str, Any]]) -> None:
        older = b"" if self._older is None else gzip.decompress(self._older.numpy().tobytes())
        entries[:] = map(json.loads, (older + self._lines).splitlines())
        self._count = len(entries)
        self._last = entries[-1:]

    def update(self, ctx: CommContext, entries: list[dict[str, Any]]) -> Progress:
        """Collective. Ranks time their evaluations apart, so all take rank 0's lines. Returns what a commit holds."""
        has_only_grown = list(map(id, entries[self._count - 1 : self._count])) == list(map(id, self._last))
        new = entries[self._count if has_only_grown else 0 :] if ctx.rank == 0 else []
        lines = "".join(json.dumps(entry, default=_to_json) + "\n" for entry in new)
        has_only_grown, lines = ctx.broadcast((has_only_grown, lines))
        if not has_only_grown:
            self._older = None
            self._lines = b""
        self._lines += lines.encode()
        self._count = len(entries)
        self._last = entries[-1:]
        if len(self._lines) > _PLAIN_BYTES:
            self._compress()
        return {"older": self._older, "lines": self._lines}

    def _compress(self) -> None:
        """A gzip file may have any number of members. With no time in them, they are the same on all ranks."""
        member = torch.frombuffer(bytearray(gzip.compress(self._lines, 1, mtime=0)), dtype=torch.uint8)
        self._older = member if self._older is None else torch.cat([self._older, member])
        self._lines = b""


def _plain(value: Any) -> Any:
    """A metric may be one of numpy's scalars."""
    return value.item() if isinstance(value, numbers.Number) and hasattr(value, "item") else value


def _to_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
