"""Wrapping a Trainer's methods, and giving each `train()` a run of its own."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from dualplane.elastic.disk.checkpoints import Checkpoints
from dualplane.errors import UsageError
from dualplane.integrations.hugging_face import private, progress
from dualplane.integrations.hugging_face.data import EvalLoaders
from dualplane.integrations.hugging_face.refusals import require_restorable
from dualplane.integrations.hugging_face.training import Training
from dualplane.integrations.run import TrainerRun

_Method = Callable[..., Any]


def attach(trainer: Any, checkpoints: Checkpoints | None, commit_every: int) -> None:
    private.require_hooks(trainer)
    require_restorable(trainer)
    adapter = _TrainerAdapter(trainer, checkpoints, commit_every)
    for hook, name in private.HOOKS.items():
        setattr(trainer, name, functools.partial(adapter.call, hook, getattr(trainer, name)))


class _TrainerAdapter:
    """The part that lasts as long as the Trainer. Each `train()` gets a Training."""

    def __init__(self, trainer: Any, checkpoints: Checkpoints | None, commit_every: int) -> None:
        self._trainer = trainer
        self._checkpoints = checkpoints
        self._commit_every = commit_every
        self._run: TrainerRun | None = None  # The one that `train()` has opened, until its loop begins.
        self._training: Training | None = None
        self._finished: list[Training] = []  # Their States keep the last commit, for a failure later in the script.
        self._eval_loaders = EvalLoaders(trainer)

    def call(self, hook: str, method: _Method, /, *args: Any, **kwargs: Any) -> Any:
        if hook == "train":
            return self._train(method, *args, **kwargs)
        if hook == "loop":
            return self._loop(method, private.arguments_of(hook, args, kwargs))
        if hook == "get_eval_loader":
            return self._eval_loaders.get(method, *args, **kwargs)
        if self._training is None:
            return method(*args, **kwargs)
        return getattr(self._training, hook)(method, *args, **kwargs)

    def _train(self, train: _Method, *args: Any, **kwargs: Any) -> Any:
        """A commit wins over `resume_from_checkpoint`, whose folder a kill may have left half written."""
        if kwargs.get("resume_from_checkpoint") or (args and args[0]):
            self._run = self._run or self._open_run()
            if self._run.is_resumed and "resume_from_checkpoint" in kwargs:
                kwargs["resume_from_checkpoint"] = None
            elif self._run.is_resumed and private.takes_checkpoint_first(train):
                args = None, *args[1:]
        return train(*args, **kwargs)

    def _open_run(self) -> TrainerRun:
        args = self._trainer.args
        require_restorable(self._trainer)
        if self._finished and self._checkpoints is not None:
            raise UsageError(
                f"this Trainer has finished its run in {self._checkpoints!r}. To train on, raise the number of steps "
                "and run the script again. For another stage, make a new Trainer with a directory of its own."
            )
        return TrainerRun(
            self._checkpoints,
            device=args.device,
            world_size=args.world_size,
            timeout=timedelta(seconds=args.ddp_timeout),
            identity=repr((os.path.abspath(args.output_dir), args.learning_rate, args.seed, args.train_batch_size)),
            on_resize=progress.resize,
        )

    def _loop(self, loop: _Method, arguments: dict[str, Any]) -> Any:
        trainer = self._trainer
        if arguments.get("trial") is not None:
            raise UsageError("make_elastic cannot tell a search's trials apart. Make a Trainer for each trial.")
        run = self._run or self._open_run()
        self._run = None
        training = self._training = Training(trainer, run, self._commit_every, self._eval_loaders)
        handler = trainer.callback_handler
        handler.call_event = functools.partial(training.call_event, handler.call_event)
        try:
            result = training.loop(loop, arguments)
        except BaseException as error:
            run.fail(error)
            raise
        finally:
            self._training = None
            del handler.call_event
        self._finished.append(training)
        return result
