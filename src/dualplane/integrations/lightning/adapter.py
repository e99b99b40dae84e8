"""Where a Trainer's loops commit, and how they are entered again in mid-run."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

import fsspec
import msgpack
import torch
from torch.utils.data import DataLoader, Dataset

from dualplane.elastic.disk.checkpoints import Checkpoints
from dualplane.errors import UsageError
from dualplane.integrations.lightning import elastic_loaders, private
from dualplane.integrations.lightning.data import LoopLoaders
from dualplane.integrations.lightning.outputs import RunOutputs
from dualplane.integrations.lightning.private import Method, is_a
from dualplane.integrations.lightning.refusals import require_restorable
from dualplane.integrations.lightning.resizing import Resizer
from dualplane.integrations.replay.variables import LoaderVariables
from dualplane.integrations.run import Progress, TrainerRun, as_item, refuse, track

_DISPLAYS = ("ProgressBar", "ModelSummary", "DeviceStatsMonitor", "ThroughputMonitor", "SaveConfigCallback")
_TENSOR, _OTHER = range(2)  # The kinds of value that msgpack does not know.


def attach(trainer: Any, checkpoints: Checkpoints | None, commit_every: int) -> None:
    private.require_hooks(trainer)
    require_restorable(trainer)
    finished: list[_Fit] = []  # Their States keep the last commit, for a failure later in the script.

    def fit(stock_fit: Method, *args: Any, **kwargs: Any) -> None:
        if trainer.fast_dev_run or private.is_tuning(trainer):  # Neither is a part of the run.
            stock_fit(*args, **kwargs)
        elif finished and checkpoints is not None:
            raise UsageError(
                f"this Trainer has finished its run in {checkpoints!r}. To train on, raise max_epochs or max_steps and "
                "run the script again. For another stage, make a new Trainer with a directory of its own."
            )
        else:
            one = _Fit(trainer, checkpoints, commit_every)
            one.fit(functools.partial(stock_fit, *args, **kwargs))
            finished.append(one)

    def run(stock_run: Method, *args: Any, **kwargs: Any) -> Any:
        with private.on_new_fetcher(trainer, functools.partial(elastic_loaders.prepare_pass, trainer)):
            return stock_run(*args, **kwargs)

    setattr(trainer, private.RUN, functools.partial(run, getattr(trainer, private.RUN)))
    setattr(trainer, private.FIT, functools.partial(fit, getattr(trainer, private.FIT)))


class _Fit:
    """One `fit()`. Its public methods wrap those of the Trainer that `private.HOOKS` names, and get them first.

    A restart runs all that a first start does up to `on_train_start`, and then takes the commit. A step is committed
    once it has been logged, and an epoch once its hooks have run. A validation has a commit before it too, with which
    a restart begins it again and repeats no step.
    """

    _run: TrainerRun

    def __init__(self, trainer: Any, checkpoints: Checkpoints | None, every: int) -> None:
        self._trainer = trainer
        self._checkpoints = checkpoints
        self._every = every
        self._patches = contextlib.ExitStack()
        self._is_in_resumed_epoch = False
        self._has_validated = False  # Since the last commit that follows a step.
        self._uncommitted_steps = 0
        self._facts: Progress = {}  # What every commit repeats of the run's beginning.

    def fit(self, fit: Method) -> None:
        with self._patches:
            for hook, path in private.HOOKS.items():
                self._wrap(self._trainer, path, getattr(self, hook))
            try:
                fit()
            except BaseException as error:
                if hasattr(self, "_run"):
                    self._run.fail(error)
                raise

    def _wrap(self, root: Any, path: str, wrapper: Method) -> None:
        self._patches.enter_context(private.wrapped(root, path, wrapper))

    # Before the first step

    def set_up(self, set_up: Method) -> None:
        """The ranks have yet to meet, and the loggers to choose their folders. The module's callbacks are there."""
        trainer = self._trainer
        module = trainer.lightning_module
        require_restorable(trainer)
        set_up()
        settings = {name: one for name, one in module.hparams.items() if isinstance(one, int | float | str)}
        self._run = TrainerRun(
            self._checkpoints,
            device=trainer.strategy.root_device,
            world_size=trainer.world_size,
            timeout=private.timeout_of(trainer),
            identity=repr((os.path.abspath(trainer.default_root_dir), type(module).__name__, settings)),
            on_resize=_resize,
        )
        self._outputs = RunOutputs(trainer, self._patches, self._run.preview.get("versions"))
        self._resizer = Resizer(trainer, self._run)
        val_loop = trainer.fit_loop.epoch_loop.val_loop
        self._training_data = LoopLoaders(trainer, trainer.fit_loop, self._patches)
        self._validation_data = LoopLoaders(trainer, val_loop, self._patches)
        self._wrap(val_loop, "reset", self._validation_data.iterate)
        self._wrap(trainer.fit_loop, "setup_data", self._set_up_data)

    def prepare_data(self, prepare: Method) -> None:
        """`setup` and `configure_model` come next, and must draw as in the first start, say for a `random_split`.

        A seed is not enough, since Lightning has just seeded the generators again if it has several ranks.
        """
        prepare()
        generators = LoaderVariables({})
        if (states := self._run.preview.get("generators_at_setup")) is None:
            first, *others = self._run.ctx.all_gather(generators.read())
            states = {name: state for name, state in first.items() if all(one.get(name) == state for one in others)}
        else:
            generators.write(states)
        self._facts["generators_at_setup"] = states

    def load_checkpoint(self, load: Method, path: Any = None, *args: Any) -> None:
        """A restart reads only the one that the run began at, which may have what no commit has: frozen weights."""
        if "start" in self._run.preview:
            path = self._run.preview["start"]
            path = path if path and fsspec.open(path).fs.exists(path) else None
        load(path, *args)

    def load_loops(self, load: Method) -> None:
        if not self._run.is_resumed:
            load()

    def _set_up_data(self, set_up: Method) -> None:
        loop = self._trainer.fit_loop

        def before_first_pass(load_states: Method) -> None:
            self._resizer.cut(private.combined_of(loop))
            load_states()
            stack.enter_context(self._training_data.standing_in())

        with contextlib.ExitStack() as stack, private.wrapped(loop, private.BEFORE_FIRST_PASS, before_first_pass):
            set_up()

    def begin(self, begin: Method) -> None:
        trainer = self._trainer
        require_restorable(trainer)
        begin()
        run = self._run
        self._resizer.pace_schedulers()
        self._facts["versions"] = run.ctx.broadcast(self._outputs.versions() if trainer.is_global_zero else None)
        self._facts["start"] = run.preview.get("start", str(trainer.ckpt_path or ""))
        private.settle_module(trainer)
        self._steppers = self._find_steppers()
        holders = trainer, trainer.datamodule, *trainer.callbacks
        tracked = [one for one in holders if not (one is None or is_a(one, *_DISPLAYS))]
        items = {name: found[0] if len(found) == 1 else found or None for name, found in self._steppers.items()}
        items["model"] = as_item(trainer.lightning_module)
        items["scaler"] = getattr(trainer.precision_plugin, "scaler", None)
        items["callbacks"] = track(tracked, trainer.lightning_module, _not_state)
        run.share_model_attributes(functools.partial(private.share_attributes, trainer.lightning_module))
        run.sync(trainer.model, items, self._facts)
        self._training_data.is_synced = self._validation_data.is_synced = True
        self._validation_state = self._validation_data.read()
        if run.is_resumed:
            self._resume()
        self._outputs.marks = run.marks
        self._outputs.is_muted = False
        if run.is_resumed and run.shared["has_epoch_ended"]:
            self._outputs.is_ending = self._is_done()
        elif run.is_resumed:
            self._is_in_resumed_epoch = True
            self._outputs.is_ending = self._is_cut_short() and not run.shared["is_pending"]
            private.finish_epoch(trainer, validates=run.shared["is_pending"])

    def _find_steppers(self) -> dict[str, list[Any]]:
        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        return {"optimizer": list(self._trainer.optimizers), "scheduler": schedulers}

    def _resume(self) -> None:
        """The State's items are restored. Bring the loops, their data and their metrics to the same point."""
        trainer = self._trainer
        saved = self._run.shared
        own = self._run.own
        values = _unpack(own["values"], trainer.strategy.root_device)
        resizer = self._resizer
        training = self._training_data
        private.write_loops(trainer, values["loops"], resizer.recount)
        training.load_again(own["training"])
        self._validation_data.load_again(own["validation"])
        for loader in private.combined_of(trainer.fit_loop).flattened:
            private.set_sampler_epoch(trainer, loader)
        if not saved["has_epoch_ended"]:
            private.begin_epoch_again(trainer)
        resizer.resume(training, own["training"]["positions"])
        self._run.restore_again()
        private.write_loops(trainer, values["loops"], resizer.recount)
        private.write_metrics(trainer, values["metrics"])
        self._outputs.last_entries = values["last_entries"]
        has_reason = any(self._run.ctx.all_gather(_has_reason_to_stop(trainer)))  # One rank's metric stops them all.
        trainer.should_stop = values["should_stop"] and (has_reason or not self._run.is_later_launch)
        self._validation_data.resume(own["validation"], own["validation"]["used"], is_exact=resizer.is_exact)
        self._validation_state = self._validation_data.read()
        training.resume(own["training"], list(map(resizer.recount, own["training"]["used"])), is_exact=resizer.is_exact)
        if saved["is_in_pass"]:
            given, _, have_cycled = values["fetcher"]
            training.iterate(private.resume_fetcher, trainer.fit_loop, resizer.recount(given), have_cycled)

    # An epoch

    def reset_epoch(self, reset: Method) -> None:
        if not self._is_in_resumed_epoch:
            reset()

    def begin_pass(self, begin: Method, fetcher: Any) -> None:
        if not self._is_in_resumed_epoch:
            self._training_data.iterate(begin, fetcher)

    def validate(self, validate: Method) -> Any:
        trainer = self._trainer
        if not (trainer.sanity_checking or self._is_within_step()):
            self._commit(is_pending=True)
        results = validate()
        self._validation_data.end_pass()
        self._validation_state = self._validation_data.read()
        self._has_validated = not trainer.sanity_checking
        return results

    def after_batch(self, validate_and_count: Method, fetcher: Any) -> None:
        trainer = self._trainer
        is_step = not self._is_within_step()
        if is_step:
            self._run.end_step()
            self._uncommitted_steps += 1
        with elastic_loaders.keeping_gradients(trainer):
            validate_and_count(fetcher)
        is_cut_short = self._is_cut_short()
        has_slow_work = self._has_validated or self._outputs.has_saved or not private.has_batches_left(trainer)
        if is_cut_short or (is_step and (has_slow_work or self._uncommitted_steps >= self._every)):
            self._commit(is_last=is_cut_short)

    def after_epoch(self, end_epoch: Method) -> None:
        """An epoch that was cut short has no commit at its end, so that a longer run goes on with its other batches."""
        self._is_in_resumed_epoch = False
        end_epoch()
        if not self._outputs.is_ending and (self._is_done() or not elastic_loaders.is_within_step(self._trainer)):
            self._commit(has_epoch_ended=True, is_last=self._is_done())

    def _is_within_step(self) -> bool:
        return private.is_accumulating(self._trainer) or elastic_loaders.is_within_step(self._trainer)

    def _is_done(self) -> bool:
        trainer = self._trainer
        return private.is_stopping(trainer) or bool(0 <= trainer.max_epochs <= trainer.current_epoch)

    def _is_cut_short(self) -> bool:
        return private.is_stopping(self._trainer) and private.has_batches_left(self._trainer)

    def _commit(self, *, is_pending: bool = False, has_epoch_ended: bool = False, is_last: bool = False) -> None:
        trainer = self._trainer
        if self._find_steppers() != self._steppers:
            refuse("its optimizers or schedulers were replaced in mid-run", "Make them all in configure_optimizers")
        is_in_pass = private.has_batches_left(trainer) and not has_epoch_ended
        if not is_in_pass:
            self._training_data.end_pass()
        fetcher = private.read_fetcher(trainer.fit_loop)
        values = {
            "loops": private.read_loops(trainer),
            "metrics": private.read_metrics(trainer),
            "fetcher": fetcher,
            "last_entries": self._outputs.last_entries,
            "should_stop": bool(trainer.should_stop),
        }
        own = {
            "values": _pack(values),
            "training": self._training_data.read(fetcher[1] if is_in_pass else 0),
            "validation": self._validation_state,
        }
        shared = {"is_pending": is_pending, "is_in_pass": is_in_pass, "has_epoch_ended": has_epoch_ended}
        self._run.commit(shared | self._facts | self._resizer.read(is_in_pass=is_in_pass), own, is_last=is_last)
        self._has_validated = self._outputs.has_saved = False
        self._uncommitted_steps = 0
        self._outputs.is_ending = is_last


def _not_state(one: Any) -> list[str]:
    """The attributes of a callback, a data module or the Trainer that are the process's own, or restored otherwise."""
    data = [name for name, value in vars(one).items() if isinstance(value, Dataset | DataLoader)]
    if is_a(one, "Trainer"):
        return [*data, *private.machinery_of(one)]
    is_stock = is_a(one, "ModelCheckpoint", "Timer", "BaseFinetuning")
    return ["trainer", "log", "log_dict", "file_exists", *data, *(private.PROCESS_ATTRIBUTES if is_stock else ())]


def _has_reason_to_stop(trainer: Any) -> bool:
    """Whether it has stopped early, or has no `max_time` left. Any other stop was meant for that launch alone."""
    remaining = (timer.time_remaining() for timer in trainer.callbacks if is_a(timer, "Timer"))
    reasons = (one.stopping_reason.name for one in trainer.callbacks if is_a(one, "EarlyStopping"))
    return any(left is not None and left <= 0 for left in remaining) or any(one != "NOT_STOPPED" for one in reasons)


def _resize(old: list[Progress], rank: int, world_size: int) -> Progress:
    own = old[rank if rank < len(old) else 0]
    if not own:
        return own
    values = [_unpack(one["values"], torch.device("cpu")) for one in old]
    metrics = private.share_metrics([one["metrics"] for one in values], world_size)
    return own | {"values": _pack(values[0] | {"metrics": metrics})}


def _pack(values: dict[str, Any]) -> list[Any]:
    """Logged tensors are new at each step. As bytes they do not make a commit look at all of its items again.

    Returns the bytes, and then each value that they only refer to, which is left to the State.
    """
    others: list[Any] = []

    def plain(value: Any) -> msgpack.ExtType:
        if isinstance(value, torch.Tensor) and value.numel() and not value.is_complex():
            elements = value.tolist() if value.ndim else value.item()
            return msgpack.ExtType(_TENSOR, msgpack.packb([str(value.dtype).removeprefix("torch."), elements]))
        others.append(value)
        return msgpack.ExtType(_OTHER, msgpack.packb(len(others)))

    return [msgpack.packb(values, default=plain), *others]


def _unpack(packed: list[Any], device: torch.device) -> Any:
    def value(kind: int, data: bytes) -> Any:
        if kind == _OTHER:
            return packed[msgpack.unpackb(data)]
        dtype, elements = msgpack.unpackb(data)
        return torch.tensor(elements, dtype=getattr(torch, dtype), device=device)

    return msgpack.unpackb(packed[0], ext_hook=value, strict_map_key=False)
