"""What every trainer's adapter needs: a context, a State, and the steps that lead up to its sync."""

from __future__ import annotations

import functools
import inspect
import os
import signal
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, NoReturn

import msgpack
import torch
import torch.distributed as dist
from torch import nn

from dualplane import _torch
from dualplane.context import CommContext, communicator_of
from dualplane.elastic.disk.checkpoints import Checkpoints
from dualplane.elastic.items.inventory import PerRank, ShareAttributes
from dualplane.elastic.items.kinds.frozen import TrainableOnly
from dualplane.elastic.items.kinds.tracked import Tracked
from dualplane.elastic.state import State, runtime_of
from dualplane.errors import UsageError
from dualplane.integrations.buckets import GradientOrder
from dualplane.integrations.layout import BatchLayout, keep_global_batch
from dualplane.integrations.logs import LogMarks

Progress = dict[str, Any]  # A commit is quickest if it holds only scalars, bytes, lists and dicts.
Resize = Callable[[list[Progress], int, int], Progress]

_ITEMS = ("model", "optimizer", "scheduler", "scaler", "callbacks")
_contexts: list[CommContext] = []  # The one that this process's trainers share, once there is one.
os.register_at_fork(after_in_child=_contexts.clear)


class _Progress:
    """An item that holds what the adapter last gave it, or what the last restore did."""

    def __init__(self, values: Progress) -> None:
        self.packed = _pack(values)

    def state_dict(self) -> dict[str, Any]:
        return {"packed": self.packed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.packed = state["packed"]


class TrainerRun:
    """One `train()` or `fit()`, as a State sees it. An adapter calls `choose_layout`, `sync` and then `commit`.

    The context stays open when training ends, so that a failure in the rest of the script still finds the last commit.

    Args:
        device: The trainer's.
        world_size: The trainer's, which must be the job's.
        timeout: How long the trainer's own collectives wait.
        identity: Tells this trainer from the next of a sweep, if that begins after this one has raised.
        on_resize: Makes a rank's own progress from all old ranks', as `PerRank`'s does.
    """

    def __init__(
        self,
        checkpoints: Checkpoints | None,
        *,
        device: torch.device,
        world_size: int,
        timeout: timedelta,
        identity: str,
        on_resize: Resize,
    ) -> None:
        self.ctx = _shared_context(device, timeout)
        if self.ctx.world_size != world_size:
            raise UsageError(
                f"the job has {self.ctx.world_size} ranks, and the trainer uses {world_size}. make_elastic needs one "
                "trainer over all of them: set it up for distributed training, or start a single process."
            )
        self._ready_for_restart()
        self._has_stepped = False
        self._has_directory = checkpoints is not None
        self._shared = _Progress({"identity": identity})
        self._own = _Progress({})
        items = {
            "dualplane_run": self._shared,
            "dualplane_rank": PerRank(self._own, functools.partial(_resize, on_resize)),
        }
        self._state = State(self.ctx, dict.fromkeys(_ITEMS) | items, checkpoints=checkpoints)
        saved = runtime_of(self._state).preview("dualplane_run")
        self.preview = _unpack(saved["packed"]) if saved else {}  # The last commit's `shared`.
        self.is_resumed = "layout" in self.preview  # Commit 0 is made before there is any progress.
        self._layouts: Progress = {}

    @property
    def shared(self) -> Progress:
        """The progress that all ranks have alike, as of the last commit."""
        return _unpack(self._shared.packed)

    @property
    def own(self) -> Progress:
        """This rank's."""
        return _unpack(self._own.packed)

    @property
    def layout_before(self) -> BatchLayout | None:
        """The one that the last commit was made with."""
        return BatchLayout(*self.preview["layout"]) if self.is_resumed else None

    def choose_layout(self, asked: BatchLayout, settings: str) -> BatchLayout:
        """The layout that keeps the run's global batch. `settings` names the options that give `asked`."""
        layout = asked
        if (before := self.layout_before) is not None:
            layout = keep_global_batch(asked, BatchLayout(*self.preview["asked"]), before.samples, settings)
        self._layouts = {"layout": list(layout), "asked": list(asked)}
        return layout

    def share_model_attributes(self, share: ShareAttributes) -> None:
        """Before `sync`: say what each rank's model is to have of the old ranks' attributes, after a resize."""
        runtime_of(self._state).share_attributes("model", share)

    def sync(self, wrapped: nn.Module, items: Mapping[str, Any], first: Progress | None = None) -> None:
        """Restore `items`, whose names are among `_ITEMS`.

        `wrapped` is the model as a training step calls it, and `first` is what commit 0 is to have in its `shared`.
        """
        self._shared.packed = _pack(self.shared | (first or {}))
        self._order = GradientOrder(wrapped, self.preview.get("gradient_order", b""))
        for name, item in items.items():
            setattr(self._state, name, item)
        source = self._state.sync().source
        self.is_later_launch = "disk" in self.ctx.all_gather(source)  # A restart finds its commit in memory.
        self._ready_for_restart()
        home = runtime_of(self._state).home
        assert home is not None
        self.marks = LogMarks(self.ctx, home, is_fresh=source == "fresh")

    def restore_again(self) -> None:
        """Undo what hooks have done to the items since `sync`."""
        self._state.rollback()

    def end_step(self) -> None:
        """An optimizer step is done."""
        self._order.end_step(self.ctx)
        if not self._has_stepped:  # NCCL connects at a group's first call.
            self._has_stepped = True
            self._ready_for_restart()

    def commit(self, shared: Progress, own: Progress, *, is_last: bool = False) -> None:
        self._shared.packed = _pack({**shared, **self._layouts, "gradient_order": self._order.packed})
        self._own.packed = _pack(own)
        if is_last and self._has_directory:
            self._state.save()
        else:
            self._state.commit()

    def fail(self, error: BaseException) -> None:
        """Training has raised. Tell the ranks that may be waiting in a commit, and keep the last one."""
        self.ctx.__exit__(type(error), error, error.__traceback__)

    def _ready_for_restart(self) -> None:
        """The trainer makes torch's groups before it comes to any code of ours, so this start must clear their way."""
        has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if has_agent and dist.is_initialized() and not os.environ.get("TORCH_GLOO_LAZY_INIT"):
            self.ctx.barrier()
            if self.ctx.rank == 0:
                _torch.withdraw_addresses()
            self.ctx.barrier()


def refuse(why: str, remedy: str) -> NoReturn:
    raise UsageError(f"make_elastic could not restore this Trainer after a restart, since {why}. {remedy}.")


def as_item(model: nn.Module) -> Any:
    """A model with PEFT's adapters is committed without its frozen base."""
    is_peft = any(type(module).__module__.startswith("peft.") for module in model.modules())
    return TrainableOnly(model) if is_peft else model


def track(objects: Iterable[Any], model: nn.Module, skip: Callable[[Any], Iterable[str]]) -> Tracked | None:
    """Callbacks and their like as one item, each under its class's name. `skip` gives one's attributes to leave out."""
    named = dict(by_name(objects))
    skipped = {name: frozenset([*skip(one), *_signal_flags(one)]) for name, one in named.items()}
    return Tracked(named, skipped, model) if named else None


def _signal_flags(callback: Any) -> list[str]:
    """The flags of an object that has a signal handler. They tell of this process, and would stop the next one too."""
    for handler in filter(inspect.isroutine, map(signal.getsignal, signal.valid_signals())):
        closure = inspect.getclosurevars(handler).nonlocals.values() if inspect.isfunction(handler) else ()
        if any(one is callback for one in (getattr(handler, "__self__", None), *closure)):
            return [name for name, value in vars(callback).items() if type(value) is bool]
    return []


def by_name(objects: Iterable[Any]) -> list[tuple[str, Any]]:
    """Each with a name that it keeps if objects of other classes come and go."""
    counts: Counter[str] = Counter()
    named = []
    for one in objects:
        name = type(one).__name__
        counts[name] += 1
        named.append((name if counts[name] == 1 else f"{name}#{counts[name]}", one))
    return named


def _shared_context(device: torch.device, timeout: timedelta) -> CommContext:
    if not _contexts or communicator_of(_contexts[0]).is_closed or communicator_of(_contexts[0]).monitor.fault:
        _contexts[:] = [CommContext(device=device, timeout=None if os.environ.get("DUALPLANE_TIMEOUT") else timeout)]
    return _contexts[0]


def _pack(values: Progress) -> Any:
    """As bytes if they are plain, since a commit then has no containers to go through."""
    try:
        return msgpack.packb(values, strict_types=True)
    except (TypeError, OverflowError):
        return values


def _unpack(packed: Any) -> Progress:
    values: Progress = msgpack.unpackb(packed, strict_map_key=False) if isinstance(packed, bytes) else packed
    return values


def _resize(on_resize: Resize, old: list[dict[str, Any]], rank: int, world_size: int) -> dict[str, Any]:
    return {"packed": _pack(on_resize([_unpack(one["packed"]) for one in old], rank, world_size))}
