"""The Trainer's own state: its counters, its running loss, its control flags and its log history."""

import json
import numbers
import statistics
from typing import Any

from dualplane.context import CommContext
from dualplane.integrations.hugging_face import private
from dualplane.integrations.run import Progress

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


def write_trainer(trainer: Any, saved: Progress) -> None:
    state = trainer.state
    vars(state).update(saved["state"])
    vars(trainer.control).update(saved["control"])
    private.write_sums(trainer, saved["sums"])
    trainer.current_flos = saved["flos"]
    has_stopped_early = trainer.control.should_training_stop and state.global_step < saved["max_steps"]
    trainer.control.should_training_stop = has_stopped_early or state.global_step >= state.max_steps


def resize(old: list[Progress], rank: int, world_size: int) -> Progress:
    """A log gives the ranks' mean loss, and the sum of their operations."""
    own = old[rank if rank < len(old) else 0]
    if not own:
        return own
    loss = statistics.fmean(one["sums"]["loss"] for one in old)
    return own | {"sums": own["sums"] | {"loss": loss}, "flos": sum(one["flos"] for one in old) / world_size}


class LogHistory:
    """Rank 0's `log_history` as lines of JSON, which a commit copies without going through its entries again."""

    def __init__(self, lines: bytes) -> None:
        self._lines = lines
        self._count = lines.count(b"\n")

    def entries(self) -> list[dict[str, Any]]:
        return list(map(json.loads, self._lines.splitlines()))

    def update(self, ctx: CommContext, entries: list[dict[str, Any]]) -> bytes:
        """Collective. Ranks time their evaluations apart, so all take rank 0's lines."""
        new = entries[self._count :] if ctx.rank == 0 else []
        lines = ctx.broadcast("".join(json.dumps(entry, default=_to_json) + "\n" for entry in new))
        self._lines += lines.encode()
        self._count += lines.count("\n")
        return self._lines


def _plain(value: Any) -> Any:
    """A metric may be one of numpy's scalars."""
    return value.item() if isinstance(value, numbers.Number) and hasattr(value, "item") else value


def _to_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
