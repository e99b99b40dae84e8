"""Where a Trainer's loop commits, and how it is entered again in mid-run."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from transformers.trainer_utils import has_length

from dualplane.data import cursor_of
from dualplane.elastic.items.kinds.optimizers import without_accelerate
from dualplane.errors import StateError, UsageError
from dualplane.integrations.hugging_face import callbacks, private, progress
from dualplane.integrations.hugging_face.data import EvalLoaders, TrainerLoader, cut_as_before
from dualplane.integrations.hugging_face.unshared import UnsharedState
from dualplane.integrations.layout import BatchLayout
from dualplane.integrations.run import Progress, TrainerRun, as_item

_Method = Callable[..., Any]

_SETTINGS = "per_device_train_batch_size and gradient_accumulation_steps"
_COMMIT = "the last commit"  # In place of the checkpoint that the Trainer takes itself to be resuming from.


class Training:
    """One `train()`. Its public methods wrap those of the Trainer that `private.HOOKS` names, and get them first.

    A step is committed once it has been logged. An evaluation or a save has a commit before it too, with which a
    restart begins it again and repeats no step.
    """

    def __init__(self, trainer: Any, run: TrainerRun, every: int, eval_loaders: EvalLoaders) -> None:
        self.run = run
        self._trainer = trainer
        self._every = every
        self._eval_loaders = eval_loaders
        self._history = progress.LogHistory(self.run.preview.get("history", {}))
        self._is_synced = False
        self._is_resuming = self.run.is_resumed  # Until the loop has come to the commit's epoch.
        self._epoch: dict[str, Any] = {}  # The arguments of the running epoch.
        self._has_ended = False  # Whether its `on_epoch_end` has been called.
        self._is_after_step = False
        self._has_slow_work = False  # Whether that step has been evaluated or saved.
        self._is_stock_resume = False  # Whether the epoch's loader is the one that `resume_from_checkpoint` made.
        self._has_converged = self.run.preview.get("has_converged", False)  # A metric has stopped it, and no clock.
        self._last_step: dict[str, Any] = {"grad_norm": None, "learning_rate": None}
        self._last_log = (-1, 0)
        self._earlier_seconds = 0.0

    # Before the first step

    def loop(self, loop: _Method, arguments: dict[str, Any]) -> Any:
        trainer = self._trainer
        args = trainer.args
        batch_size = private.get_batch_size(trainer)
        accumulation = args.gradient_accumulation_steps
        ranks = trainer.get_total_train_batch_size(args) // (batch_size * accumulation)
        if trainer.accelerator.split_batches or self.run.preview.get("has_own_global_batch"):
            ranks = 1
        self._asked = BatchLayout(ranks, batch_size, accumulation)
        self._layout = self.run.choose_layout(self._asked, _SETTINGS)
        private.set_batch_size(trainer, self._layout.batch_size)
        args.gradient_accumulation_steps = self._layout.accumulation
        if self._is_resuming:
            arguments["resume_from_checkpoint"] = None
        return loop(**arguments)

    def count_steps(self, count: _Method, args: Any, dataloader: Any) -> Any:
        """What `drop_last` drops depends on the micro-batches, so after a resize an epoch is cut to the old length."""
        first = BatchLayout(*self.run.preview.get("first_layout", self._layout))
        drops_micro_batch = args.dataloader_drop_last and args.train_sampling_strategy != "batch_rebalance"
        if first != self._layout and drops_micro_batch and has_length(dataloader):
            dataloader = cut_as_before(dataloader, self._trainer.num_examples(dataloader), first, self._layout)
        return count(args, dataloader)

    def call_event(self, call: _Method, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        was_stopping = control.should_training_stop
        control = self._deliver(call, event, args, state, control, **kwargs)
        if event in ("on_evaluate", "on_log") and control.should_training_stop and not was_stopping:
            self._has_converged = True
        return control

    def _deliver(self, call: _Method, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if event == "on_log" and self._is_resuming:  # From a hook that an earlier start has run.
            return control
        if event == "on_log" and self._is_synced:
            step, number = self._last_log
            key = self._last_log = state.global_step, number + 1 if step == state.global_step else 0
            handler = self._trainer.callback_handler
            return callbacks.deliver_log(handler, self.run.marks, key, args, state, control, **kwargs)
        if event == "on_epoch_begin" and self._is_resuming and not self._epoch:
            return control
        is_set_up = self._trainer.callback_handler.train_dataloader is not None
        if (event == "on_train_begin" and not is_set_up) or (event == "on_step_begin" and not self._epoch):
            raise UsageError(
                f"make_elastic could not restore a {type(self._trainer).__name__}, which has a training loop of its "
                "own in place of the Trainer's. Keep its model and optimizer in a dp.State."
            )
        control = call(event, args, state, control, **kwargs)
        if event == "on_train_begin":
            self._trainer.control = control
            self._sync()
        elif event == "on_epoch_end":
            self._has_ended = True
        return control

    def _sync(self) -> None:
        """It follows `on_train_begin`, where callbacks set up what a fresh start and a restart have alike."""
        trainer = self._trainer
        self._loader = TrainerLoader(trainer.callback_handler.train_dataloader)
        self._facts = self._check_loader()
        self._unshared = UnsharedState(trainer.model, trainer.args)
        items = {
            "model": as_item(trainer.model),
            "optimizer": without_accelerate(trainer.optimizer),
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "callbacks": callbacks.track_callbacks(trainer),
        }
        self.run.sync(trainer.model_wrapped, items)
        self._is_synced = True
        if self._is_resuming:
            own = self.run.own
            self._last_step = dict(own["last_step"])
            self._last_log = tuple(own["last_log"])
            self._earlier_seconds = own["seconds"]
            self._eval_loaders.saved = dict(own["eval_loaders"])

    def _check_loader(self) -> Progress:
        """Refuse a resize that the data cannot follow. Returns what the next restart needs to do the same."""
        loader = self._loader
        saved = self.run.preview
        before = self.run.layout_before
        has_own_global_batch = cursor_of(loader.resumable.loader) is not None
        if has_own_global_batch and before is None:
            self._layout = self.run.choose_layout(self._asked._replace(ranks=1), _SETTINGS)
        samples = self._layout._replace(batch_size=loader.batch_size() or self._layout.batch_size).samples
        if before is not None and before != self._layout:
            if samples != saved["samples"]:
                raise StateError(
                    f"this run has a global batch of {saved['samples']} samples, and its loader would now give "
                    f"{samples}. Have get_train_dataloader take its batch size from the Trainer's args, or start the "
                    f"run on {before.ranks} ranks. Nothing is lost."
                )
            if saved["is_in_pass"]:
                loader.require_same_order(before, self._layout)
        return {
            "samples": samples,
            "first_layout": saved.get("first_layout", list(self._layout)),
            "grouping": loader.keep_order(saved.get("grouping")),
            "has_own_global_batch": has_own_global_batch,
            "world_size": self.run.ctx.world_size,
        }

    # An epoch

    def run_epoch(self, run_epoch: _Method, *args: Any, **kwargs: Any) -> None:
        epoch = private.arguments_of("run_epoch", args, kwargs)
        if self._is_resuming and epoch["epoch"] < self.run.shared["epoch"] and not self._is_last(epoch):
            return
        epoch["train_dataloader"] = self._loader.outer
        epoch["start_time"] -= self._earlier_seconds
        self._epoch = epoch
        self._has_ended = False
        self._is_stock_resume = False
        self._loader.used = 0
        self._loader.is_exhausted = False
        if self._is_resuming and not self._resume():
            return
        ignores_skip = self._trainer.args.ignore_data_skip
        self._trainer.args.ignore_data_skip &= epoch["resume_from_checkpoint"] != _COMMIT
        try:
            run_epoch(**epoch)
        finally:
            self._trainer.args.ignore_data_skip = ignores_skip

    def _resume(self) -> bool:
        """Finish the commit's step. Returns whether its epoch goes on."""
        trainer = self._trainer
        saved = dict(self.run.shared)
        self._epoch["epoch"] = saved["epoch"]
        self._write_trainer()
        goes_on = saved["is_in_pass"] and not (saved["has_ended"] and trainer.control.should_training_stop)
        if goes_on:  # A callback may open there what its other hooks use.
            trainer.callback_handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)
            if callbacks.handles(trainer, "on_epoch_begin"):
                self.run.restore_again()
            self._write_trainer()
        self._is_resuming = False
        if goes_on or saved["is_pending"] or not trainer.control.should_training_stop:
            self._resume_loader(saved)
        self._has_ended = saved["has_ended"]
        self._loader.is_exhausted = not saved["is_in_pass"]
        if saved["is_pending"]:
            private.finish_step(trainer, self._epoch)
        if goes_on and not (saved["has_ended"] and trainer.control.should_training_stop):
            self._has_ended = False
            self._epoch["resume_from_checkpoint"] = _COMMIT
            self._epoch["epochs_trained"] = saved["epoch"]
            self._epoch["steps_trained_in_current_epoch"] = self._loader.used
            return True
        return False

    def _write_trainer(self) -> None:
        keeps_stop = self._has_converged or not self.run.is_later_launch
        progress.write_trainer(self._trainer, self.run.own, keeps_stop=keeps_stop)
        self._unshared.write(self.run.own["unshared"])
        self._history.restore(self._trainer.state.log_history)

    def _resume_loader(self, saved: Progress) -> None:
        before = self.run.layout_before
        assert before is not None
        is_exact = before == self._layout and saved["world_size"] == self.run.ctx.world_size
        steps = -(-saved["used"] // before.accumulation)
        used = saved["used"] if before == self._layout else steps * self._layout.accumulation
        self._loader.resume(
            self.run.own["loader"], used if saved["is_in_pass"] else 0, saved["epoch"], is_exact=is_exact
        )

    def skip_batches(self, skip: _Method, loader: Any, batches: int) -> Any:
        if self._epoch["resume_from_checkpoint"] == _COMMIT:
            return loader
        self._is_stock_resume = True
        self._loader.used = batches
        return skip(loader, batches)

    def load_generators(self, load: _Method, checkpoint: str) -> None:
        if checkpoint != _COMMIT:
            load(checkpoint)

    def get_batches(self, get: _Method, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        control = self._trainer.control
        is_resumed = self._epoch.get("resume_from_checkpoint") == _COMMIT
        if is_resumed and (control.should_epoch_stop or control.should_training_stop):
            return [], None  # The loop looks at those flags only after a step.
        used = self._loader.used
        batches = get(self._loader.take(epoch_iterator), *args, **kwargs)
        self._loader.is_exhausted = self._loader.used - used < self._layout.accumulation
        return batches

    # After a step, or an epoch

    def after_step(self, log_evaluate_save: _Method, loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> Any:
        for name, value in (("grad_norm", grad_norm), ("learning_rate", kwargs.get("learning_rate"))):
            if value is not None:  # Otherwise the epoch ends with no step since the restart.
                self._last_step[name] = value
        kwargs["learning_rate"] = self._last_step["learning_rate"]
        self.run.end_step()
        self._is_after_step = True
        self._has_slow_work = False
        try:
            result = log_evaluate_save(loss, self._last_step["grad_norm"], *args, **kwargs)
        finally:
            self._is_after_step = False
        if self._has_ended or self._has_slow_work or self._trainer.state.global_step % self._every == 0:
            self._commit(is_pending=False)
        return result

    def evaluate(self, evaluate: _Method, *args: Any, **kwargs: Any) -> Any:
        if self._is_resuming:  # It is `eval_on_start`.
            return {}
        return self.save(evaluate, *args, **kwargs)

    def save(self, save: _Method, *args: Any, **kwargs: Any) -> Any:
        if self._is_after_step:
            self._commit(is_pending=True)
            self._has_slow_work = True
        return save(*args, **kwargs)

    def finish(self, finish: _Method, *args: Any, **kwargs: Any) -> Any:
        arguments = private.arguments_of("finish", args, kwargs)
        arguments["start_time"] -= self._earlier_seconds
        self._loader.resumable.end_pass()
        return finish(**arguments)

    def _is_last(self, epoch: dict[str, Any]) -> bool:
        return bool(epoch["epoch"] + 1 >= self._trainer.state.num_train_epochs)

    def _commit(self, *, is_pending: bool) -> None:
        trainer = self._trainer
        loader = self._loader
        is_stopping = trainer.control.should_training_stop
        is_used_up = loader.is_exhausted or (loader.has_length and loader.used >= self._epoch["steps_in_epoch"])
        is_in_pass = not self._has_ended or (is_stopping and not is_used_up)  # A finished run may be given more steps.
        if not is_in_pass:
            loader.resumable.end_pass()
        shared = {
            "epoch": self._epoch["epoch"],
            "used": loader.used,
            "is_in_pass": is_in_pass,
            "has_ended": self._has_ended,
            "is_pending": is_pending,
            "has_converged": self._has_converged,
            "history": self._history.update(self.run.ctx, trainer.state.log_history),
        }
        own = {
            "loader": None if self._is_stock_resume and is_in_pass else loader.resumable.position(),
            "eval_loaders": self._eval_loaders.positions(),
            "last_step": {name: None if one is None else float(one) for name, one in self._last_step.items()},
            "unshared": self._unshared.read(),
            "last_log": list(self._last_log),
            "seconds": time.time() - self._epoch["start_time"],
        }
        is_last = self._has_ended and not is_pending and (is_stopping or self._is_last(self._epoch))
        self.run.commit(shared | self._facts, own | progress.read_trainer(trainer), is_last=is_last)
