"""Every use of Lightning's private API, so that a new release of it has one file to be checked against.

Its public hooks come before a batch is counted and logged, and its own way into the middle of an epoch is not exact.
"""

import contextlib
import csv
import functools
import operator
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch

from dualplane.elastic.items.extras.attributes import Changes
from dualplane.errors import UsageError, ignoring

Method = Callable[..., Any]

# Where the Trainer has the methods that are wrapped, by the name of the adapter's.
HOOKS = {
    "set_up": "strategy.setup_environment",
    "prepare_data": "_data_connector.prepare_data",
    "load_checkpoint": "_checkpoint_connector._restore_modules_and_callbacks",
    "load_loops": "_checkpoint_connector.restore_loops",
    "begin": "fit_loop.on_run_start",
    "reset_epoch": "fit_loop.epoch_loop.reset",
    "begin_pass": "fit_loop.epoch_loop.on_run_start",
    "after_batch": "fit_loop.epoch_loop.on_advance_end",
    "validate": "fit_loop.epoch_loop.val_loop.run",
    "after_epoch": "fit_loop.on_advance_end",
}
FIT = "_fit_impl"  # It runs on every rank, once Lightning's launcher has started them.
RUN = "_run"  # It is inside each of fit(), validate(), test() and predict().
BEFORE_FIRST_PASS = "_load_combined_loader_states"  # The fit loop has made its loaders, and has yet to iterate them.
PROCESS_ATTRIBUTES = ("_fs", "_last_time_checked", "_start_time", "_end_time", "_offset", "_restarting")  # Callbacks'.
# The Trainer's attributes that its loops set, or that a restart may have to set otherwise.
_LOOP_ATTRIBUTES = ("should_stop", "accumulate_grad_batches", "val_check_batch", "_last_val_time", "_train_start_time")

_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")
_REPORTS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter", "_current_fx")
_LOG_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "metric_attribute")
_SUMS = ("value", "cumulated_batch_size", "_forward_cache", "_computed", "_update_count")


def is_a(one: Any, *names: str) -> bool:
    """`isinstance`, for Lightning's classes in whichever of its packages."""
    return any(cls.__name__ in names and cls.__module__.startswith(_PACKAGES) for cls in type(one).__mro__)


def require_hooks(trainer: Any) -> None:
    for path in (FIT, RUN, f"fit_loop.{BEFORE_FIRST_PASS}", *HOOKS.values()):
        try:
            operator.attrgetter(path)(trainer)
        except AttributeError:
            raise UsageError(
                f"make_elastic does not know this release of Lightning, whose Trainer has no {path}. "
                "It is tested with 2.6."
            ) from None


@contextlib.contextmanager
def wrapped(root: Any, path: str, wrapper: Method) -> Iterator[None]:
    """For a while, a call of the method at that path goes to `wrapper`, which gets the method first."""
    *holders, name = path.split(".")
    holder = functools.reduce(getattr, holders, root)
    own = {name: vars(holder)[name]} if name in vars(holder) else {}
    vars(holder)[name] = functools.partial(wrapper, getattr(holder, name))
    try:
        yield
    finally:
        del vars(holder)[name]
        vars(holder).update(own)


# The set-up


def timeout_of(trainer: Any) -> timedelta:
    return getattr(trainer.strategy, "_timeout", None) or timedelta(minutes=30)


def has_comm_state(trainer: Any) -> bool:
    return getattr(trainer.strategy, "_ddp_comm_state", None) is not None


def fetches_in_step(trainer: Any) -> bool:
    """Whether `training_step` takes a `dataloader_iter`. That is known once the loaders are made."""
    return is_a(trainer.fit_loop._data_fetcher, "_DataLoaderIterDataFetcher")


def is_tuning(trainer: Any) -> bool:
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def settle_module(trainer: Any) -> None:
    """Set now what Lightning would set on the module and the data module later, so that it does not count as state."""
    module = trainer.lightning_module
    getattr(trainer.datamodule, "hparams", None)
    if trainer.model is not module:
        module.forward = module.forward
    module._metric_attributes = {id(one): name for name, one in torchmetrics_of(module).items()} or None


def machinery_of(trainer: Any) -> list[str]:
    """The Trainer's attributes that are neither a setting nor a subclass's own."""
    parts = [name for name, one in vars(trainer).items() if type(one).__module__.startswith(_PACKAGES)]
    return [*parts, *_LOOP_ATTRIBUTES, FIT, RUN, "callbacks", "_loggers", "datamodule", "profiler"]


def torchmetrics_of(module: Any) -> dict[str, Any]:
    return {name: one for name, one in module.named_modules() if isinstance(one, sys.modules["torchmetrics"].Metric)}


# The loops


def is_accumulating(trainer: Any) -> bool:
    return bool(trainer.fit_loop._should_accumulate())


def has_batches_left(trainer: Any) -> bool:
    return not trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def is_stopping(trainer: Any) -> bool:
    """For another reason than the number of epochs."""
    return bool(
        0 <= trainer.max_steps <= trainer.global_step or (trainer.should_stop and trainer.fit_loop._can_stop_early)
    )


def read_loops(trainer: Any) -> dict[str, Any]:
    loop = trainer.fit_loop.epoch_loop
    return {
        "counts": [[vars(one.total), vars(one.current)] for one in _counters(trainer)],
        "is_last_batch": [loop.batch_progress.is_last_batch, loop.val_loop.batch_progress.is_last_batch],
        "steps": loop._batches_that_stepped,
        "has_validated": loop.val_loop._has_run,
        "validated": loop.val_loop._seen_batches_per_dataloader,
        "seconds_since_validation": time.monotonic() - getattr(trainer, "_last_val_time", time.monotonic()),
        "is_stock_restart": trainer.fit_loop._restarting,
    }


def write_loops(trainer: Any, saved: dict[str, Any], recount: Callable[[int], int]) -> None:
    """`recount` gives a number of training batches as they are now cut."""
    loop = trainer.fit_loop.epoch_loop
    for counter, parts in zip(_counters(trainer), saved["counts"], strict=True):
        convert = recount if counter is loop.batch_progress else int
        for tracker, counts in zip((counter.total, counter.current), parts, strict=True):
            vars(tracker).update({name: convert(count) for name, count in counts.items()})
    loop.batch_progress.is_last_batch, loop.val_loop.batch_progress.is_last_batch = saved["is_last_batch"]
    if loop.batch_progress.is_last_batch and recount(2**20) != 2**20 and trainer.num_training_batches < float("inf"):
        loop.batch_progress.current.increment_by(trainer.num_training_batches - loop.batch_progress.current.ready)
    loop._batches_that_stepped = saved["steps"]
    loop.val_loop._has_run = saved["has_validated"]
    loop.val_loop._seen_batches_per_dataloader = defaultdict(int, saved["validated"])
    trainer._last_val_time = time.monotonic() - saved["seconds_since_validation"]
    for one in (trainer.fit_loop, loop, loop.val_loop):
        one.on_iteration_done()  # It forgets that it has loaded a checkpoint, as a Tuner has it do.
    trainer.fit_loop._restarting = saved["is_stock_restart"]


def begin_epoch_again(trainer: Any) -> None:
    """A hook may open there what others use. One that cannot run twice has left its work in the commit."""
    module = trainer.lightning_module
    hooks = [functools.partial(callback.on_train_epoch_start, trainer, module) for callback in trainer.callbacks]
    module._current_fx_name = "on_train_epoch_start"
    for hook in (*hooks, module.on_train_epoch_start):
        with ignoring(Exception):
            hook()
    module._current_fx_name = None


def finish_epoch(trainer: Any, *, validates: bool) -> None:
    loop = trainer.fit_loop
    if validates:
        loop.epoch_loop.on_advance_end(loop._data_fetcher)
    loop.advance()
    loop.on_advance_end()
    loop.on_iteration_done()


def _counters(trainer: Any) -> list[Any]:
    loop = trainer.fit_loop.epoch_loop
    optimizer = loop.automatic_optimization.optim_progress.optimizer
    steps = optimizer.step, optimizer.zero_grad, loop.manual_optimization.optim_step_progress, loop.scheduler_progress
    return [trainer.fit_loop.epoch_progress, loop.batch_progress, loop.val_loop.batch_progress, *steps]


# A loop's loaders


def source_of(loop: Any) -> Any:
    """Its `dataloader()` gives them, and its `instance` is the module or data module that makes them."""
    return loop._data_source


def combined_of(loop: Any) -> Any:
    """Its CombinedLoader, or None."""
    return loop._combined_loader


def load_again(trainer: Any, loop: Any, epoch: int) -> None:
    """Have the loop ask for its loaders, as it did in that epoch."""
    epochs = trainer.fit_loop.epoch_progress.current
    now = dict(vars(epochs))
    epochs.processed = epochs.completed = epoch
    trainer.validating = loop is not trainer.fit_loop
    loop._combined_loader = None
    loop.setup_data()
    trainer.training = True
    vars(epochs).update(now)


@contextlib.contextmanager
def on_new_fetcher(trainer: Any, prepare: Method) -> Iterator[None]:
    """For a while, each fetcher that one of the Trainer's loops makes goes to `prepare`, with its CombinedLoader."""

    def select(is_training: bool, stock_select: Method, owner: Any, stage: Any) -> Any:
        def set_up(combined: Any) -> None:
            del fetcher.setup
            prepare(fetcher, combined, is_training=is_training)
            fetcher.setup(combined)

        fetcher = stock_select(owner, stage)
        if owner is trainer:
            fetcher.setup = set_up
        return fetcher

    package = next(cls.__module__ for cls in type(trainer.fit_loop).__mro__ if cls.__module__.startswith(_PACKAGES))
    with contextlib.ExitStack() as stack:
        for name in ("fit_loop", "evaluation_loop", "prediction_loop"):
            module = sys.modules[f"{package.rpartition('.')[0]}.{name}"]
            stack.enter_context(wrapped(module, "_select_data_fetcher", functools.partial(select, name == "fit_loop")))
        yield


def stop_prefetching(fetcher: Any, is_at_end: Callable[[], bool]) -> None:
    """`is_at_end` says whether the batch that was just fetched is the last."""
    stock = type(fetcher)

    def fetch(self: Any) -> Any:
        batch = stock.__next__(self)
        self.done = self.done or is_at_end()
        return batch

    if is_a(fetcher, "_PrefetchDataFetcher"):
        fetcher.prefetch_batches = 0
        fetcher.__class__ = type(stock.__name__, (stock,), {"__next__": fetch})


def read_fetcher(loop: Any) -> tuple[int, int, list[bool]]:
    """The batches that it has given, those that it holds, and which of the loaders have begun a second pass."""
    held = len(getattr(loop._data_fetcher, "batches", ()))
    return loop._data_fetcher.fetched - held, held, list(getattr(loop._combined_loader._iterator, "_consumed", ()))


def resume_fetcher(loop: Any, given: int, have_cycled: list[bool]) -> None:
    fetcher = loop._data_fetcher
    iter(fetcher)
    fetcher.fetched += given
    fetcher._start_profiler = loop.epoch_loop._on_before_fetch
    fetcher._stop_profiler = loop.epoch_loop._on_after_fetch
    fetcher._batch_idx = given - 1  # What a step that takes a `dataloader_iter` is told.
    loop._combined_loader._iterator._idx += given
    loop._combined_loader._iterator._consumed = list(have_cycled)


def set_sampler_epoch(trainer: Any, loader: Any) -> None:
    sys.modules[type(trainer.fit_loop).__module__]._set_sampler_epoch(loader, trainer.current_epoch)


# What `self.log` has gathered


def read_metrics(trainer: Any) -> dict[str, Any]:
    """A validation's sums end with it, so only its results are among them."""
    logged = {}
    for key, one in trainer.fit_loop.epoch_loop._results.items():
        if not one.has_reset:
            meta = one.meta
            sums = {name: vars(one)[name] for name in _SUMS[0 if one.is_tensor else 2 :] if name in vars(one)}
            options = [getattr(meta, name) for name in _LOG_OPTIONS]
            logged[key] = [meta.reduce_fx.__name__, sums, options, meta.sync.should, meta.sync.rank_zero_only]
    return {"logged": logged, "reports": [getattr(trainer._logger_connector, name) for name in _REPORTS]}


def write_metrics(trainer: Any, saved: dict[str, Any]) -> None:
    results = trainer.fit_loop.epoch_loop._results
    classes = sys.modules[type(results).__module__]
    metadata = type("RestoredMetadata", (classes._Metadata,), {"__ne__": _adopt_options})
    results.clear()
    for key, (reduction, sums, options, is_synced, is_rank_0_only) in saved["logged"].items():
        meta = metadata(reduce_fx=reduction, **dict(zip(_LOG_OPTIONS, options, strict=True)))
        meta.sync = classes._Sync(trainer.strategy.reduce, is_synced, is_rank_0_only)
        results[key] = classes._ResultMetric(meta, "value" in sums).to(trainer.strategy.root_device)
        if "value" not in sums:
            results[key].value = operator.attrgetter(meta.metric_attribute)(trainer.lightning_module)
        vars(results[key]).update(sums)
    vars(trainer._logger_connector).update(zip(_REPORTS, saved["reports"], strict=True))


def share_metrics(old: list[dict[str, Any]], world_size: int) -> dict[str, Any]:
    """What each of that many ranks must have gathered, for the epoch's results to count all that the old ones had."""
    for key, (reduction, sums, *_) in old[0]["logged"].items():
        for name in sums.keys() & _SUMS[:2]:
            parts = torch.stack([one["logged"][key][1][name] for one in old if key in one["logged"]])
            sums[name] = getattr(parts, reduction)() if reduction in ("min", "max") else parts.sum() / world_size
    return old[0]


def share_attributes(module: Any, old: list[Changes], rank: int, world_size: int) -> Changes:
    """A new rank follows rank 0, except that each old rank's torchmetrics states go to one rank alone."""
    changed = {path: dict(own) for path, own in old[rank if rank < len(old) else 0].items()}
    for path, metric in torchmetrics_of(module).items():
        own = changed.setdefault(path, {})
        for name, reduce in metric._reductions.items():
            parts = [one[path][name] for one in old[rank::world_size] if name in one.get(path, ())]
            is_list = isinstance(metric._defaults[name], list)
            if is_list or getattr(reduce, "__name__", "") in ("dim_zero_sum", "dim_zero_min", "dim_zero_max"):
                own.pop(name, None)
                if parts:
                    own[name] = [one for part in parts for one in part] if is_list else reduce(torch.stack(parts))
    return changed


def _adopt_options(restored: Any, given: Any) -> bool:
    """`self.log` compares its options with those of its first call. A process group, for one, is this start's own."""
    vars(restored).update(vars(given))
    return False


# Loggers


def folder_version(logger: Any) -> int | str | None:
    """That of a logger which writes to a numbered folder."""
    return logger.version if is_a(logger, "CSVLogger", "TensorBoardLogger") else None


def reopen_logger(logger: Any, version: int | str) -> None:
    """A CSVLogger would begin by deleting the file that it finds."""
    if not isinstance(logger._version, str):
        logger._version = version
    hparams = getattr(logger._experiment, "hparams", {})
    logger._experiment = None
    if is_a(logger, "CSVLogger"):
        package = next(cls.__module__ for cls in type(logger).__mro__ if cls.__module__.startswith(_PACKAGES))
        writer = logger._experiment = object.__new__(sys.modules[package].ExperimentWriter)
        with wrapped(writer, "_check_log_dir_exists", lambda _: None):
            writer.__init__(logger.log_dir)
        writer.hparams.update(hparams)
        with ignoring(FileNotFoundError), writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])


def flush_logger(logger: Any) -> None:
    logger.save()
    if is_a(logger, "TensorBoardLogger") and logger._experiment is not None:
        logger._experiment.flush()
