"""The Trainer's callbacks: which of them have state, and which are logs."""

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from dualplane.elastic.items.kinds.tracked import Tracked
from dualplane.integrations.hugging_face import private
from dualplane.integrations.logs import LogMarks
from dualplane.integrations.run import by_name, track


def track_callbacks(trainer: Any) -> Tracked | None:
    """The program's own callbacks and its subclass of the Trainer, and those of transformers that export a state."""
    objects = list(filter(_has_state, trainer.callback_handler.callbacks))
    if vars(trainer).keys() - private.stock_attributes() - {"_is_dualplane_elastic"} or not _is_stock(trainer):
        objects.append(trainer)
    return track(objects, trainer.model, lambda one: private.stock_attributes() if one is trainer else _display_of(one))


def handles(trainer: Any, event: str) -> bool:
    """Whether a callback that has state does something at that event."""
    nothing = getattr(transformers.TrainerCallback, event)
    callbacks = filter(_has_state, trainer.callback_handler.callbacks)
    return any(getattr(type(callback), event, None) is not nothing for callback in callbacks)


def deliver_log(handler: Any, marks: LogMarks, key: tuple[int, int], *event: Any, **kwargs: Any) -> Any:
    """Call each `on_log` that has not had this entry. One that changes its callback is state, and is run again."""
    args, state, control = event
    alone = copy.copy(handler)
    for name, callback in by_name(handler.callbacks):
        if type(callback).on_log is transformers.TrainerCallback.on_log or marks.has(name, *key):
            continue
        alone.callbacks = [callback]
        before = _glance(callback, control)
        control = type(handler).call_event(alone, "on_log", args, state, control, **kwargs)
        if _glance(callback, control) == before:
            marks.note(name, *key)
        else:
            marks.forget(name)
    return control


def _is_stock(one: Any) -> bool:
    return type(one).__module__.startswith("transformers.")


def _has_state(callback: Any) -> bool:
    return isinstance(callback, ExportableState) or not _is_stock(callback)


def _display_of(callback: Any) -> tuple[str, ...]:
    """A progress bar, and a logger's connection, are the process's own."""
    bases = {cls.__module__ for cls in type(callback).__mro__}
    if isinstance(callback, transformers.ProgressCallback):
        return "training_bar", "prediction_bar", "current_step"
    return ("_initialized",) if "transformers.integrations.integration_utils" in bases else ()


def _glance(callback: Any, control: Any) -> Any:
    return (dict(vars(control)), _shape_of(vars(callback), 3)) if _has_state(callback) else None


def _shape_of(value: Any, depth: int) -> Any:
    """Enough to show that an attribute has been set, or a container in it has grown."""
    if isinstance(value, Mapping) and depth and len(value) <= 256:
        return {key: _shape_of(one, depth - 1) for key, one in value.items()}
    if isinstance(value, list | dict | set | deque):
        return len(value), id(value[-1]) if isinstance(value, list | deque) and value else 0
    return repr(value) if isinstance(value, int | float | str) else id(value)
