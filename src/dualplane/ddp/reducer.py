"""Which backward passes are averaged, and in which buckets."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import xxhash
from torch import Tensor

from dualplane import _torch
from dualplane.context import communicator_of
from dualplane.ddp.buckets import BucketPlan, make_buckets, make_plan, parameters_in
from dualplane.ddp.compare import describe_parameter
from dualplane.ddp.parameters import Parameters
from dualplane.ddp.reduction import BackwardReduction, BackwardSummary, BucketLayout, Hook
from dualplane.ddp.traffic import GradientTraffic
from dualplane.errors import MismatchError, UsageError
from dualplane.formatting import minority, name_ranks
from dualplane.health.call_sites import call_path

if TYPE_CHECKING:
    from dualplane.context import CommContext
    from dualplane.ddp.module import DDP

_MOST_UNREACHED = 1024  # a teacher's forwards never get a backward
_STRAY = -1  # in place of a count of skipped steps


class _Skips(NamedTuple):
    """A rank's training forwards that had no backward, since its last one."""

    steps: int = 0  # those from a place in the program whose other forwards do get one, unlike a metric's
    forwards: int | None = None  # all of them. None for a rank that has joined.
    paths: Sequence[int] = ()  # of all of its training forwards, with or without a backward
    is_through: bool = False  # the backward has gone through a forward of the wrapper


class _Backward:
    """A backward pass in progress, with the reentrant ones inside it."""

    task = -1  # autograd's number for the part that is running
    is_running: Callable[[], object] = staticmethod(lambda: True)  # falsy once an exception has ended it
    syncs: bool | None = None  # whether it goes through a forward that was outside `no_sync`. None if through none.
    is_due = False  # it must be averaged even if no gradient comes, since they may on other ranks
    earliest = math.inf  # the number of the first forward that it goes through
    reduction: BackwardReduction | None = None


class GradientReducer:
    """Averages the gradients of a wrapper's parameters in every backward that reaches them outside `no_sync`.

    torch's reducer is armed by a forward, for one gradient each of the parameters that it was built with. This one is
    set off by the gradients themselves, and then looks at what the module has become.

    Args:
        caps: The bytes in each bucket, if this rank is the one to lay them out. The last repeats.
        common_caps: The same, as every rank has them.

    Attributes:
        plan: The buckets, as ranks have agreed on them after a first backward. Parameters that come later are appended.
        active_ranks: The number to divide by.
        is_open: Whether the context is. Afterwards the module can be trained by itself.
    """

    def __init__(
        self,
        ctx: CommContext,
        label: str,
        wrapper: DDP,
        gradients: GradientTraffic,
        caps: Sequence[float],
        common_caps: Sequence[float],
    ) -> None:
        self._ctx = ctx
        self._label = label
        self._wrapper = weakref.proxy(wrapper)  # a cycle would keep averaging after `del ddp`
        self._gradients = gradients
        self._caps = caps
        self._common_caps = common_caps
        self._this = weakref.ref(self)
        self.parameters = Parameters(wrapper, wrapper._names_left_alone(), weakref.proxy(self))
        self._is_alone = ctx.world_size == 1
        self.hook: Hook | None = None
        self.active_ranks = ctx.world_size
        self.is_open = True
        self._step_paths: set[int] = set()  # where the forwards came from that a backward has gone through
        communicator_of(ctx).on_close(functools.partial(_on_close, self._this))
        self.reset(None)

    def reset(self, plan: BucketPlan | None) -> None:
        """Forget every step so far. All ranks hold the same parameters now, whose gradients may be set by hand."""
        self.parameters.find_changes()
        self.parameters.mark_replicated()
        self.replan(plan)
        self._backward: _Backward | None = None
        self._forwards = itertools.count()
        self._unreached: dict[int, int] = {}  # the paths of training forwards that no backward has gone through
        self._paths: list[int] = []  # of the training forwards since the last averaging
        self._has_run_forward = False  # since then, in any mode
        self._was_through = True  # whether the last averaged backward went through the wrapper
        self._has_failed = False  # and so this rank cannot tell how many steps it has skipped
        self._blind_syncs: bool | None = None  # the wish of a forward whose outputs cannot be followed
        self._local = set(self.parameters.names)  # the ids of parameters that may hold a gradient of this rank alone
        self._agreed: list[str] = []  # the parameters' description at the last averaging

    def replan(self, plan: BucketPlan | None) -> None:
        # Where the parameters in use change from step to step, the first step's order says little.
        self.plan = [] if plan is None and self._wrapper.find_unused_parameters else plan
        self._layout: BucketLayout | None = None
        self._wrapper._note_buckets(are_final=self.plan is not None)

    def follow_outputs(self, output: object, syncs: bool, is_step: bool) -> None:
        """Have a backward that goes through a forward's `output` say so."""
        nodes = _torch.nodes_behind(output)
        trains = self.parameters.any_trainable()
        self._blind_syncs = syncs if trains and not nodes else None
        number = next(self._forwards)
        self._has_run_forward = True
        if nodes and is_step and trains and not self._is_alone:
            path = self._unreached[number] = call_path()
            self._paths.append(path)
            if len(self._unreached) > _MOST_UNREACHED:
                del self._unreached[next(iter(self._unreached))], self._paths[0]
        hook = functools.partial(_on_output, self._this, number, syncs, trains)
        for node in nodes:
            node.register_prehook(hook)

    def replicate_new_parameters(self, src: int) -> None:
        """Give parameters that were added since the wrapping the values of `src`, as the others got rank 0's."""
        new = self.parameters.new
        with communicator_of(self._ctx).labelled(f"{self._label} new parameters {_summary(self._describe(new))}"):
            theirs = self._ctx.broadcast(new if self._ctx.rank == src else None, src=src)
        if self._ctx.rank != src:
            _torch.copy_unnoticed(list(new.values()), [theirs[name].to(new[name].device) for name in new])
        self.parameters.mark_replicated()
        self._layout = None  # it describes them as new

    def shadow_backward(self) -> None:
        """Take part in the others' backward with zeros, in buckets that no gradient of this rank is a view of."""
        self.parameters.find_changes()
        if self._wrapper.gradient_as_bucket_view:
            self._layout = None
        reduction = self._start(is_shadow=True)
        if reduction is not None:
            self._conclude(reduction, _Skips())

    def _enter(self) -> _Backward:
        """The backward that is running, whose end is awaited from its first event on."""
        backward = self._backward
        if backward is None or not backward.is_running():
            backward = self._backward = _Backward()
        task = _torch.backward_id()
        if task != backward.task:
            at_end = functools.partial(self._finish, backward)
            backward.task = task
            if backward.is_running is _Backward.is_running:
                backward.is_running = weakref.ref(at_end)  # autograd drops its callbacks after an exception
            _torch.after_backward(at_end)
        return backward

    def forget_backward(self) -> None:
        """A forward begins, which may run a backward of its own."""
        if not _torch.in_backward():
            self._backward = None
            self._blind_syncs = None

    def _reach(self, number: int, syncs: bool, trains: bool) -> None:
        backward = self._enter()
        backward.syncs = backward.syncs or syncs
        backward.is_due |= syncs and trains and _torch.accumulates_all_gradients()
        backward.earliest = min(backward.earliest, number)
        if number in self._unreached:
            self._step_paths.add(self._unreached.pop(number))

    def on_gradient(self, parameter: Tensor) -> None:
        backward = self._backward
        if backward is None or backward.task != _torch.backward_id():
            backward = self._enter()
        try:
            reduction = backward.reduction or self._on_first_gradient(backward, parameter)
            if reduction is not None:
                reduction.add(parameter)
        except MismatchError:
            self._has_failed = True
            raise

    def _on_first_gradient(self, backward: _Backward, parameter: Tensor) -> BackwardReduction | None:
        if not self._syncs(backward):
            self._local.add(id(parameter))
            return None
        self.parameters.find_changes()
        if id(parameter) not in self.parameters.names:  # it has left the module, or is ignored
            return None
        reduction = backward.reduction = self._start()
        if reduction is not None:
            for other, node in self._accumulators:  # those that this backward lacks must not hold up their buckets
                if other is not parameter and not _torch.will_run(node):
                    reduction.add(other)
        return reduction

    def _syncs(self, backward: _Backward) -> bool:
        if self._is_alone and self.hook is None:
            return False
        if backward.syncs is not None:
            return backward.syncs
        if self._blind_syncs is not None:
            return self._blind_syncs
        return bool(self._wrapper.require_backward_grad_sync) and self.is_open

    def _finish(self, backward: _Backward) -> None:
        if backward is not self._backward:
            return
        self._backward = None
        if backward.reduction is None and backward.is_due and self._syncs(backward):
            self.parameters.find_changes()
            backward.reduction = self._start()
        is_through = backward.syncs is not None or self._blind_syncs is not None
        self._blind_syncs = None
        if backward.reduction is not None:
            self._conclude(backward.reduction, self._count_skips(backward, is_through))
            self._was_through = is_through

    def _count_skips(self, backward: _Backward, is_through: bool) -> _Skips:
        if not is_through and self._is_stray():
            return _Skips(_STRAY, 0, self._paths)
        if not self._unreached:
            return _Skips(0, 0, self._paths, is_through)
        paths = [path for number, path in self._unreached.items() if backward.syncs and number < backward.earliest]
        return _Skips(sum(path in self._step_paths for path in paths), len(paths), self._paths, is_through)

    def _is_stray(self) -> bool:
        """Whether a backward around the wrapper is no step, as for a saliency map. An empty batch's has only zeros."""
        if self._has_run_forward or not self._was_through:
            return False
        return any(each.grad is not None and each.grad.any() for each in self.parameters.named.values())

    def _start(self, is_shadow: bool = False) -> BackwardReduction | None:
        if _torch.in_compiled_backward():
            raise UsageError(
                f"{self._label} cannot average the gradients of a backward under compiled autograd. Set "
                '`torch._dynamo.config.optimize_ddp = "python_reducer"` before the wrapping, or turn it off.'
            )
        layout = self._layout
        if layout is None or not layout.is_free or layout.version != self.parameters.version:
            layout = self._lay_out()
        if not layout.buckets:
            return None
        label = f"{self._label} gradients"
        if self._description is not self._agreed and self._description != self._agreed:
            label += f" {_summary(self._description, self._agreed)}"
        return BackwardReduction(
            self._ctx, self._gradients, label, layout, self.hook, self.active_ranks, is_shadow=is_shadow
        )

    def _lay_out(self) -> BucketLayout:
        parameters = self.parameters
        self._layout = None  # its memory goes first
        trained = {name: each for name, each in reversed(parameters.named.items()) if each.requires_grad}
        planned = {name for names in self.plan or () for name in names}
        unplanned = {name: each for name, each in trained.items() if name not in planned}
        caps = [math.inf] if self.plan is None else self._common_caps
        self._extended_plan = [*(self.plan or ()), *make_plan(unplanned, parameters.sparse, caps)]
        sent = parameters.named if self.hook and trained else trained  # a hook's state relies on each bucket's size
        as_views = self._wrapper.gradient_as_bucket_view
        self._layout = BucketLayout(
            make_buckets(self._extended_plan, sent, parameters.sparse, as_views=as_views), parameters
        )
        self._description = self._describe({**trained, **parameters.new})
        searched = parameters_in(self._layout.buckets[:-1] if self._wrapper.find_unused_parameters else ())
        self._accumulators = [(each, _torch.accumulator(each)) for each in searched if each.requires_grad]
        return self._layout

    def _describe(self, named: dict[str, Tensor]) -> list[str]:
        new = self.parameters.new
        return [f"{'new ' * (name in new)}{name!r} {describe_parameter(each)}" for name, each in named.items()]

    def _conclude(self, reduction: BackwardReduction, skips: _Skips) -> None:
        layout = reduction.layout
        if self._local:
            frozen = (each for each in layout.named.values() if not each.requires_grad and each.grad is not None)
            reduction.late.update(self._local.intersection(map(id, frozen)))
        is_sure = not self._has_failed
        self._has_failed = True
        self._unreached.clear()
        self._paths = []
        self._has_run_forward = False
        summary = reduction.finish(skips.steps if is_sure else None)
        self._has_failed = False
        self._local.clear()
        self._agreed = self._description
        if self.plan is not None:
            self.plan = self._extended_plan
        if summary is not None:
            self._act_on(summary, reduction, skips)
        self._wrapper._end_step()

    def _act_on(self, summary: BackwardSummary, reduction: BackwardReduction, skips: _Skips) -> None:
        src = summary.lowest_rank
        if self.parameters.new:
            self.replicate_new_parameters(src)
        with communicator_of(self._ctx).labelled(f"{self._label} gradients"):
            if self.plan is None:
                self.replan(
                    self._ctx.broadcast(self._observed_plan(reduction) if self._ctx.rank == src else None, src=src)
                )
            if summary.skips_differ:
                made = None if skips.forwards is None else sum(path in self._step_paths for path in skips.paths)
                notes = self._ctx.all_gather((skips.steps, skips.forwards, made, skips.is_through))
                steps, forwards, passes, are_through = zip(*notes, strict=True)
                if _STRAY in steps and any(are_through):
                    raise _strayed(self._label, [rank for rank, count in enumerate(steps) if count == _STRAY])
                have_skipped_together = len(set(forwards) - {None}) == 1  # some in a branch that was new to them
                have_chosen_apart = len(set(passes) - {None}) == 1  # among one step's forwards, as the worst of three
                if not (have_skipped_together or have_chosen_apart):
                    raise _skipped(self._label, steps)

    def _observed_plan(self, reduction: BackwardReduction) -> BucketPlan:
        """Buckets in the order in which the gradients came, so that each can leave early."""
        parameters = self.parameters
        names = (parameters.names[key] for key in [*reduction.arrivals, *reduction.layout.places])
        return make_plan({name: parameters.named[name] for name in names}, parameters.sparse, self._caps)


@_torch.not_compiled
def _on_output(this: Callable[[], GradientReducer | None], number: int, syncs: bool, trains: bool, _: object) -> None:
    if (reducer := this()) is not None:
        reducer._reach(number, syncs, trains)


def _on_close(this: Callable[[], GradientReducer | None], _: object) -> None:
    if (reducer := this()) is not None:
        reducer.is_open = False


def _summary(lines: list[str], before: Sequence[str] = ()) -> str:
    """A text that differs where `lines` do, and names the first change since `before`."""
    old, now = set(before), set(lines)
    changes = [*(line for line in lines if line not in old), *(f"no {line}" for line in before if line not in now)]
    digest = xxhash.xxh32_hexdigest("\n".join(lines).encode())
    return f"[{len(lines)} in all, {digest}{''.join(f': {change}' for change in changes[:1])}]"


def _strayed(label: str, ranks: list[int]) -> MismatchError:
    return MismatchError(
        f"{name_ranks(ranks)} made a backward around the wrapper {label}, while the others took a step through it. "
        "Put a backward that is no step under `model.no_sync()`, or use `torch.autograd.grad`.",
        ranks,
    )


def _skipped(label: str, counts: Sequence[int]) -> MismatchError:
    sides: dict[int, list[int]] = {}
    for rank, count in enumerate(counts):
        sides.setdefault(count, []).append(rank)
    lines = [f"ranks are in different steps of {label}. Training forwards that had no backward, since the last one:"]
    lines += [f"  {name_ranks(ranks)}: {count}" for count, ranks in sides.items()]
    lines.append(
        'Every rank must skip the same steps: decide with `ctx.all_reduce(skip, op="any")`. '
        "Run a forward that is no step under `torch.no_grad()` or in `eval()` mode."
    )
    return MismatchError("\n".join(lines), minority(list(sides.values())))
