"""Every use of the Trainer's private API, so that a new release of transformers has one file to be checked against.

Its public hooks cannot make its loop begin in mid-run without a checkpoint folder, nor come between a step's log and
its evaluation.
"""

import dis
import functools
import inspect
from collections.abc import Callable
from typing import Any

import transformers

from dualplane.errors import UsageError

# The Trainer's methods, by the name of the adapter's that each is wrapped in.
HOOKS = {
    "train": "train",
    "loop": "_inner_training_loop",
    "count_steps": "set_initial_training_values",
    "run_epoch": "_run_epoch",
    "after_step": "_maybe_log_save_evaluate",
    "evaluate": "_evaluate",
    "save": "_save_checkpoint",
    "load_generators": "_load_rng_state",
    "finish": "_finalize_training",
    "get_batches": "get_batch_samples",
    "skip_batches": "get_resumed_dataloader",
    "get_eval_loader": "get_eval_dataloader",
}
_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "_initial_num_input_tokens_seen")


def require_hooks(trainer: Any) -> None:
    if missing := [name for name in HOOKS.values() if not hasattr(trainer, name)]:
        raise UsageError(
            f"make_elastic does not know the Trainer of transformers {transformers.__version__}, which has no "
            f"{missing[0]}. It is tested with 5.27."
        )


def arguments_of(hook: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, as the Trainer's own method has them."""
    return dict(zip(_parameters(hook), args, strict=False)) | kwargs


def takes_checkpoint_first(train: Callable[..., Any]) -> bool:
    """Whether a `train`, which may be a subclass's, has `resume_from_checkpoint` where the Trainer's own does."""
    return next(iter(inspect.signature(train).parameters), "") in ("resume_from_checkpoint", "args")


def read_sums(trainer: Any) -> dict[str, Any]:
    """What the next log, and the summary at the end, are made from."""
    return {"loss": trainer._tr_loss.item(), **{name: getattr(trainer, name, 0) for name in _SUMS}}


def write_sums(trainer: Any, sums: dict[str, Any]) -> None:
    trainer._tr_loss.fill_(sums["loss"])
    vars(trainer).update({name: sums[name] for name in _SUMS})


def finish_step(trainer: Any, epoch_arguments: dict[str, Any]) -> None:
    """Log, evaluate and save, as far as the control flags ask for that."""
    names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
    trainer._maybe_log_save_evaluate(trainer._tr_loss, None, *(epoch_arguments[name] for name in names))


def get_batch_size(trainer: Any) -> int:
    return int(trainer._train_batch_size)


def set_batch_size(trainer: Any, batch_size: int) -> None:
    trainer._train_batch_size = batch_size
    trainer.args.per_device_train_batch_size = batch_size // max(1, trainer.args.n_gpu)


def kept_eval_loaders(trainer: Any) -> list[Any]:
    """Those whose workers stay from one evaluation to the next."""
    return list(getattr(trainer, "_eval_dataloaders", {}).values())


@functools.cache
def stock_attributes() -> frozenset[str]:
    """Those that the Trainer's own code sets, as opposed to a subclass's."""
    methods: list[Callable[..., Any]] = [one for one in vars(transformers.Trainer).values() if inspect.isfunction(one)]
    steps = (step for method in methods for step in dis.get_instructions(inspect.unwrap(method)))
    return frozenset(step.argval for step in steps if step.opname == "STORE_ATTR") | {"_trial", *HOOKS.values()}


@functools.cache
def _parameters(hook: str) -> list[str]:
    return list(inspect.signature(getattr(transformers.Trainer, HOOKS[hook])).parameters)[1:]
