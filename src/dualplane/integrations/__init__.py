"""`make_elastic`: other projects' trainers on a State. Their packages are imported only by those who pass one."""

import importlib
import numbers
import os
from typing import Any, TypeVar

from dualplane import _torch
from dualplane.elastic.disk.checkpoints import Checkpoints
from dualplane.elastic.storage import url
from dualplane.errors import UsageError

__all__ = ["make_elastic"]

_T = TypeVar("_T")

_ADAPTERS = {"transformers": "hugging_face", "lightning": "lightning", "pytorch_lightning": "lightning"}
_MARK = "_is_dualplane_elastic"


@_torch.not_compiled
def make_elastic(
    trainer: _T, *, checkpoints: Checkpoints | str | os.PathLike[str] | None = None, commit_every: int = 1
) -> _T:
    """Have a trainer commit as it goes, so that a restarted script goes on from the last commit.

    Call it on every rank, before `train()` or `fit()`.

    Args:
        trainer: A `transformers.Trainer` or a `lightning.Trainer`, or an instance of a subclass.
        checkpoints: Where commits go on disk. A path or URL stands for a `Checkpoints` with its defaults. Without it
            they are kept in each host's memory, until the launch ends.
        commit_every: The number of optimizer steps between commits.

    Returns:
        The same trainer.

    Raises:
        ValueError: An argument is not valid, or the trainer is set up in a way that a restart could not restore.
    """
    packages = (cls.__module__.partition(".")[0] for cls in type(trainer).__mro__ if cls.__name__ == "Trainer")
    adapter = next((_ADAPTERS[package] for package in packages if package in _ADAPTERS), None)
    if adapter is None:
        raise UsageError(
            f"make_elastic takes a transformers.Trainer or a lightning.Trainer, not {trainer!r:.80}. "
            "For a training loop of your own, use dp.State."
        )
    if isinstance(checkpoints, str | os.PathLike):
        checkpoints = Checkpoints(checkpoints)
    if not (checkpoints is None or isinstance(checkpoints, Checkpoints)):
        raise UsageError(
            f"make_elastic's checkpoints must be a dp.Checkpoints, a path or a URL, not {url.show(checkpoints)}"
        )
    if isinstance(commit_every, bool) or not isinstance(commit_every, numbers.Integral) or commit_every < 1:
        raise UsageError(f"make_elastic's commit_every must be a number of steps, 1 or more, not {commit_every!r}")
    if hasattr(trainer, _MARK):
        raise UsageError("make_elastic has been given this trainer before. Call it once, with all of its options.")
    module: Any = importlib.import_module(f"{__name__}.{adapter}")
    module.attach(trainer, checkpoints, int(commit_every))
    setattr(trainer, _MARK, True)
    return trainer
