"""Which backward passes are averaged, and in which buckets."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from dualplane import _torch
from dualplane.ddp.buckets import BucketPlan, make_buckets, make_plan
from dualplane.ddp.compare import describe_parameter, summarize
from dualplane.ddp.parameters import ParameterTracker
from dualplane.ddp.reduction import BackwardReduction, BucketLayout, Hook
from dualplane.ddp.skips import NO_STEP, ForwardLog, Skips, check_skips
from dualplane.ddp.traffic import GradientTraffic
from dualplane.errors import MismatchError, UsageError

_ONE_BUCKET = 1 << 30  # bytes


class _Backward:
    """A backward pass in progress, with the reentrant ones inside it."""

    task = -1  # autograd's number for the part that is running
    is_running: Callable[[], object] = staticmethod(lambda: True)  # falsy once an exception has ended it
    syncs: bool | None = None  # whether it goes through a forward that was outside `no_sync`. None if through none.
    is_due = False  # it must be averaged even if no gradient comes, since they may on other ranks
    earliest = math.inf  # the number of the first forward that it goes through
    reduction: BackwardReduction | None = None


class GradientReducer:
    """The reducer that averages a wrapper's gradients in every backward that reaches them outside `no_sync`.

    torch's reducer is armed by a forward, for one gradient each of the parameters that it was built with. This one is
    set off by the gradients themselves, and then looks at what the module has become.

    Args:
        options: The wrapper's keyword arguments.
        on_averaged: Runs at the end of each backward that was averaged.

    Attributes:
        plan: The buckets, as ranks have agreed on them after a first backward. Parameters that come later are appended.
    """

    def __init__(
        self, traffic: GradientTraffic, wrapper: Any, options: Mapping[str, Any], on_averaged: Callable[[], None]
    ) -> None:
        self._traffic = traffic
        self._comm = traffic.comm
        self._label = traffic.label
        self._wrapper: Any = weakref.proxy(wrapper)  # a cycle would keep averaging after `del ddp`
        self._common_caps = _bucket_caps(options)
        # Buckets that overlap nothing only make ranks wait for each other more often.
        merges = not traffic.overlaps and _may_merge_buckets(wrapper.module, options)
        self._own_caps = [_ONE_BUCKET] if merges else self._common_caps
        self._on_averaged = on_averaged
        self._forwards = ForwardLog()
        self._on_output = weakly(self._reach)
        self.parameters = ParameterTracker(wrapper, _torch.names_left_alone(wrapper), weakly(self._on_gradient))
        self.hook: Hook | None = None
        self.divisor = self._comm.size
        self.reset(None)

    def reset(self, plan: BucketPlan | None) -> None:
        """Forget every step so far. All ranks hold the same parameters now, whose gradients may be set by hand."""
        self.parameters.find_changes()
        self.parameters.mark_replicated()
        self.replan(plan)
        self._forwards.clear()
        self._backward: _Backward | None = None
        self._was_through = True  # whether the last averaged backward went through the wrapper
        self._has_failed = False  # and so this rank cannot tell how many steps it has skipped
        self._opaque_syncs: bool | None = None  # `syncs` of a forward in whose output no tensor could be found
        self._local = set(self.parameters.names)  # the ids of parameters that may hold a gradient of this rank alone
        self._agreed: list[str] = []  # the parameters' description at the last averaging

    def replan(self, plan: BucketPlan | None) -> None:
        # Where the parameters in use change from step to step, the first step's order says little.
        self.plan = [] if plan is None and self._wrapper.find_unused_parameters else plan
        self._layout: BucketLayout | None = None
        _torch.note_buckets(self._wrapper, are_final=self.plan is not None)

    def begin_forward(self) -> None:
        """Catch up with the module, and forget an earlier backward, since the forward may run one of its own."""
        if _torch.backward_id() == -1:
            self._backward = None
            self._opaque_syncs = None
        self.parameters.find_replacements(claim=True)
        self.divisor = self._comm.size

    def watch_outputs(self, output: object, syncs: bool, is_step: bool) -> None:
        """Have a backward that goes through a forward's `output` say so."""
        nodes = _torch.nodes_behind(output)
        trains = self.parameters.any_trainable()
        self._opaque_syncs = syncs if trains and not nodes else None
        number = self._forwards.add(is_step and trains and bool(nodes) and self._comm.size > 1)
        hook = functools.partial(self._on_output, number, syncs, trains)
        for node in nodes:
            node.register_prehook(hook)

    def replicate_new_parameters(self, src: int) -> None:
        """Give parameters that were added since the wrapping the values of `src`, as the others got rank 0's."""
        new = self.parameters.new
        with self._comm.labelled(f"{self._label} new parameters {summarize(self._describe(new))}"):
            theirs = self._traffic.ctx.broadcast(new if self._comm.rank == src else None, src=src)
        if self._comm.rank != src:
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
            self._conclude(reduction, Skips())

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

    def _reach(self, number: int, syncs: bool, trains: bool, output_gradients: object) -> None:
        backward = self._enter()
        backward.syncs = backward.syncs or syncs
        backward.is_due |= syncs and trains and _torch.accumulates_all_gradients()
        backward.earliest = min(backward.earliest, number)
        self._forwards.reach(number)

    def _on_gradient(self, parameter: Tensor) -> None:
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
        if self._comm.size == 1 and self.hook is None:
            return False
        if backward.syncs is not None:
            return backward.syncs
        if self._opaque_syncs is not None:
            return self._opaque_syncs
        return bool(self._wrapper.require_backward_grad_sync) and not self._comm.is_closed  # then it trains by itself

    def _finish(self, backward: _Backward) -> None:
        if backward is not self._backward:
            return
        self._backward = None
        if backward.reduction is None and backward.is_due and self._syncs(backward):
            self.parameters.find_changes()
            backward.reduction = self._start()
        is_through = backward.syncs is not None or self._opaque_syncs is not None
        self._opaque_syncs = None
        if backward.reduction is None:
            return
        skips = self._forwards.count_skips(backward.earliest if backward.syncs else 0, is_through)
        if not is_through and self._is_no_step():
            skips = skips._replace(steps=NO_STEP)
        self._conclude(backward.reduction, skips)
        self._was_through = is_through

    def _is_no_step(self) -> bool:
        """Whether a backward around the wrapper is none, as for a saliency map. An empty batch's has only zeros."""
        if self._forwards.has_forwards or not self._was_through:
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
            label += f" {summarize(self._description, self._agreed)}"
        return BackwardReduction(self._traffic, label, layout, self.hook, self.divisor, is_shadow)

    def _lay_out(self) -> BucketLayout:
        parameters = self.parameters
        self._layout = None  # its memory goes first
        trained = {name: each for name, each in reversed(parameters.named.items()) if each.requires_grad}
        planned = {name for names in self.plan or () for name in names}
        unplanned = {name: each for name, each in trained.items() if name not in planned}
        caps = [math.inf] if self.plan is None else self._common_caps
        self._extended_plan = [*(self.plan or ()), *make_plan(unplanned, parameters.sparse, caps)]
        sent = parameters.named if self.hook and trained else trained  # a hook's state relies on each bucket's size
        buckets = make_buckets(self._extended_plan, sent, parameters.sparse, self._wrapper.gradient_as_bucket_view)
        self._layout = BucketLayout(buckets, parameters)
        self._description = self._describe({**trained, **parameters.new})
        early = buckets[:-1] if self._wrapper.find_unused_parameters else []
        searched = [each for bucket in early for each in bucket.parameters if each.requires_grad]
        self._accumulators = [(each, _torch.accumulator(each)) for each in searched]
        return self._layout

    def _describe(self, named: dict[str, Tensor]) -> list[str]:
        new = self.parameters.new
        return [f"{'new ' * (name in new)}{name!r} {describe_parameter(each)}" for name, each in named.items()]

    def _conclude(self, reduction: BackwardReduction, skips: Skips) -> None:
        if self._local:
            named = reduction.layout.named
            frozen = (each for each in named.values() if not each.requires_grad and each.grad is not None)
            reduction.late.update(self._local.intersection(map(id, frozen)))
        skipped_steps = None if self._has_failed else skips.steps
        self._forwards.clear()
        self._has_failed = True  # unless `finish` returns
        reduction.finish(skipped_steps)
        self._has_failed = False
        self._local.clear()
        self._agreed = self._description
        if self.plan is not None:
            self.plan = self._extended_plan
        if reduction.lowest_rank is not None:
            self._reconcile(reduction, reduction.lowest_rank, skips)
        self._on_averaged()

    def _reconcile(self, reduction: BackwardReduction, src: int, skips: Skips) -> None:
        """After an irregular backward, take the new parameters and the buckets of `src`, and check the steps."""
        if self.parameters.new:
            self.replicate_new_parameters(src)
        with self._comm.labelled(f"{self._label} gradients"):
            if self.plan is None:
                observed = self._observed_plan(reduction) if self._comm.rank == src else None
                self.replan(self._traffic.ctx.broadcast(observed, src=src))
            if reduction.skips_differ:
                check_skips(self._label, self._traffic.ctx.all_gather(tuple(skips)))

    def _observed_plan(self, reduction: BackwardReduction) -> BucketPlan:
        """Buckets in the order in which the gradients came, so that each can leave early."""
        parameters = self.parameters
        names = (parameters.names[key] for key in [*reduction.arrivals, *reduction.layout.places])
        return make_plan({name: parameters.named[name] for name in names}, parameters.sparse, self._own_caps)


def _bucket_caps(options: Mapping[str, Any]) -> list[float]:
    """In bytes, of which the last repeats. torch's default starts with a small bucket, to get the traffic going."""
    cap = options.get("bucket_cap_mb")
    return [size * 2**20 for size in options.get("bucket_cap_mb_list") or ([1, 25] if cap is None else [cap])]


def _may_merge_buckets(module: nn.Module, options: Mapping[str, Any]) -> bool:
    """Ranks may differ on merging, since rank 0 lays the buckets out, except with `find_unused_parameters`."""
    is_chosen = any(options.get(name) is not None for name in ("bucket_cap_mb", "bucket_cap_mb_list"))
    return not (is_chosen or options.get("find_unused_parameters")) and all(p.is_cpu for p in module.parameters())


def weakly(method: Any) -> Callable[..., None]:
    """A callback that calls a bound method for as long as its object lives, and does not keep that alive."""
    owner = weakref.ref(method.__self__)
    function = method.__func__

    @_torch.not_compiled
    def call(*args: Any) -> None:
        if (alive := owner()) is not None:
            function(alive, *args)

    return call
