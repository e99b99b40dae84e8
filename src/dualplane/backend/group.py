"""The backend's ProcessGroup: torch's methods, under the names of every release, each of which makes one call."""

# mypy: disable-error-code="override, assignment"

from __future__ import annotations

import operator
import os
import threading
import types
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dualplane import _torch, accelerator
from dualplane.backend import calls, reducing
from dualplane.backend.gpu.launches import StreamWork
from dualplane.backend.gpu.messages import MessageWork
from dualplane.backend.gpu.route import GpuRoute, StreamBarrierCall
from dualplane.backend.mailbox import Mailbox
from dualplane.backend.operands import alias, flatten
from dualplane.backend.work import CallQueue, FinishedWork, JoinedWork, QueuedWork, locate, with_futures
from dualplane.collectives import exits
from dualplane.collectives.communicator import Communicator, open_communicator
from dualplane.config import Options, to_seconds
from dualplane.errors import DualplaneError, UsageError
from dualplane.health.call_sites import call_site
from dualplane.world.job_spec import JobSpec

NAME = "dualplane"
_CPU = torch.device("cpu")
_NO_TIME = timedelta()


def create_group(spec: Any, backend_options: Any) -> BackendGroup:
    """What torch calls on the members of each new group. `spec` has the store, the ranks and the timeout."""
    ranks = spec.global_ranks_in_group or range(spec.group_size)
    return BackendGroup(spec.store, spec.group_rank, ranks, spec.timeout, dist.group.WORLD, backend_options)


class BackendGroup(dist.ProcessGroup):
    """A process group that takes any tensor, checks every call, and never hangs.

    Args:
        store: Where the members meet.
        rank: This one's place among the `global_ranks` of the members.
        timeout: How long a call waits for a peer. DUALPLANE_TIMEOUT takes the place of torch's defaults.
        parent: If that is of this backend too, the group fails and ends with it.
        nccl_options: The script's `pg_options`.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        global_ranks: Sequence[int],
        timeout: timedelta,
        parent: Any,
        nccl_options: Any = None,
    ) -> None:
        super().__init__(rank, len(global_ranks))
        is_open = timeout in _torch.default_timeouts() and os.environ.get("DUALPLANE_TIMEOUT", "").strip()
        self.options = Options.resolve(timeout=None if is_open else timeout)
        # Ranks that each name only their own group give different groups one name.
        spec = JobSpec(dist.PrefixStore(f"{min(global_ranks)}", store), rank, global_ranks, is_backend=True)
        on_cpu = self.options.model_copy(update={"data_backend": "gloo"})  # the script chooses its GPU, or none
        self.communicator: Communicator = open_communicator(spec, on_cpu, _CPU, getattr(parent, "communicator", None))
        self._queue = CallQueue(self.communicator.executor)
        self._mailbox = Mailbox(self.communicator, self.options.timeout)
        self._timeout = self.options.timeout
        self._store = store
        self._name = ""
        self._description = ""
        self._coalesced: list[dist.Work] | None = None
        self._nccl_options = nccl_options
        self._gpu: GpuRoute | None = None  # from the first GPU tensor on
        self._batch: list[MessageWork] | None = None  # GPU messages that are yet to be started together
        self.communicator.channels.deadlocks.is_enabled = self._has_one_thread
        self.communicator.on_close(self._drain)
        self.communicator.on_close(lambda error: self._gpu.close(error) if self._gpu else None)
        exits.close_at_exit(self.communicator)

    # Collectives. Python passes a tensor or a list of one, and options or else the op or the root.

    @_torch.not_compiled
    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None, timeout: Any = None) -> dist.Work:
        tensors = _one(tensors)
        operands = list(map(alias, tensors))
        kind = reducing.SparseAllReduceCall if operands[0].is_sparse else reducing.AllReduceCall
        return self._make(kind(operands, operands, _op_in(opts, op)), tensors, opts, timeout)

    @_torch.not_compiled
    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> dist.Work:
        operands = alias(tensors)
        return self._make(reducing.AllReduceCall(operands, operands, _op_in(opts, None)), tensors, opts)

    @_torch.not_compiled
    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, timeout: Any = None, root: int = 0) -> dist.Work:
        tensors = _one(tensors)
        operands = alias(tensors)
        call = reducing.ReduceCall(operands, operands, _op_in(opts, op), _root_in(opts, root))
        return self._make(call, tensors, opts, timeout)

    @_torch.not_compiled
    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, op: Any = None, timeout: Any = None
    ) -> dist.Work:
        if isinstance(outputs, Tensor):
            return self.reduce_scatter([outputs], [inputs], opts, op, timeout)
        call = reducing.ReduceScatterCall(alias(inputs), alias(outputs), _op_in(opts, op))
        return self._make(call, outputs, opts, timeout)

    reduce_scatter_single = _reduce_scatter_base = reduce_scatter
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = reduce_scatter

    @_torch.not_compiled
    def broadcast(self, tensors: Any, opts: Any = None, timeout: Any = None, root: int = 0) -> dist.Work:
        tensors = _one(tensors)
        operands = list(map(alias, tensors))
        return self._make(calls.BroadcastCall(operands, operands, _root_in(opts, root)), tensors, opts, timeout)

    @_torch.not_compiled
    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None) -> dist.Work:
        if isinstance(inputs, Tensor):
            return self.allgather([outputs], [inputs], opts, timeout)
        return self._make(calls.AllGatherCall(alias(inputs), alias(outputs)), outputs, opts, timeout)

    all_gather_single = _allgather_base = allgather
    all_gather_single_coalesced = allgather_into_tensor_coalesced = allgather

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        """`outputs` has a list for each rank, and not for each input."""
        by_input = [[each[index] for each in outputs if index < len(each)] for index in range(len(inputs))]
        return self._make(calls.AllGatherCall(alias(inputs), alias(by_input)), outputs, opts)

    @_torch.not_compiled
    def gather(self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, root: int = 0) -> dist.Work:
        if isinstance(inputs, Tensor):
            return self.gather([outputs], [inputs], opts, timeout, root)
        return self._make(calls.GatherCall(alias(inputs), alias(outputs), _root_in(opts, root)), outputs, opts, timeout)

    gather_single = gather_into_tensor = gather

    @_torch.not_compiled
    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, root: int = 0) -> dist.Work:
        if isinstance(outputs, Tensor):
            return self.scatter([outputs], [inputs], opts, timeout, root)
        return self._make(
            calls.ScatterCall(alias(inputs), alias(outputs), _root_in(opts, root)), outputs, opts, timeout
        )

    @_torch.not_compiled
    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        return self._make(calls.AllToAllCall(alias(inputs), alias(outputs)), outputs, opts)

    @_torch.not_compiled
    def alltoall_base(
        self, output: Tensor, input: Tensor, output_split_sizes: Any, input_split_sizes: Any, opts: Any = None
    ) -> dist.Work:
        splits = list(map(int, input_split_sizes)), list(map(int, output_split_sizes))
        return self._make(calls.AllToAllCall(alias(input), alias(output), splits), [output], opts)

    all_to_all_single = alltoall_base

    @_torch.not_compiled
    def barrier(self, opts: Any = None, timeout: Any = None) -> dist.Work:
        call = calls.BarrierCall((), ())
        if self._gpu is not None and self._gpu.has_used_nccl:
            self._gpu.launch_barrier(self._seconds_in(opts, timeout))
            call = StreamBarrierCall(self._gpu.device)
        elif accelerator.is_initialised() and _torch.is_registered(self) and "nccl" in dist.get_backend(self):
            call = StreamBarrierCall(self._gpu.device if self._gpu else accelerator.current_device())
        return self._make(call, (), opts, timeout)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every timeout names all the ranks that are late."""
        step = self._in_turn(calls.BarrierCall((), ()))
        self._queue.run("monitored_barrier", step, self.communicator, to_seconds(timeout or self._timeout))

    # Point to point

    @_torch.not_compiled
    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> dist.Work:
        return self._post("send", self._mailbox.send, tensors, dstRank, tag)

    @_torch.not_compiled
    def recv(self, tensors: Any, srcRank: int | None, tag: int = 0) -> dist.Work:
        return self._post("recv", self._mailbox.recv, tensors, srcRank, tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> dist.Work:
        return self.recv(tensors, None, tag)

    recvAnysource = recv_anysource

    def start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []
        self._batch = self._batch or []

    def end_coalescing(self, device: torch.device) -> dist.Work:
        works = self._coalesced or []
        self._coalesced = None
        self._end_batch()
        return JoinedWork(works)

    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing

    def as_one_batch(self, post: Callable[[], Any]) -> Any:
        """Run `batch_isend_irecv`."""
        self._batch = self._batch or []
        try:
            return post()
        finally:
            self._end_batch()

    # The group itself

    def connect(self, device: torch.device) -> None:
        """Connect NCCL now, with all ranks, and not at the first GPU tensor."""
        self.bound_device_id = device
        if accelerator.is_gpu(device) and self._gpu is None:
            self._route_for(device).connect("connecting to device_id", self._timeout)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> Any:
        """The group of `ranks`, which are this one's, or None on the others."""
        if self.rank() not in ranks:
            return None
        name = group_name or f"{self._name}:split:{list(ranks)}"
        members = [self.communicator.world.global_ranks[rank] for rank in ranks]
        store = dist.PrefixStore(name, self._store)
        timeout = timeout or timedelta(seconds=self._timeout)
        if opts is None or isinstance(opts, types.SimpleNamespace):  # older releases pass _DeviceBackend's by default
            opts = self._nccl_options
        group = BackendGroup(store, ranks.index(self.rank()), members, timeout, self, opts)
        group.setGroupName(name)
        group.setGroupDesc(group_desc or "")
        return group

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = self._mailbox.timeout = self._allow(timeout)

    def shutdown(self) -> None:
        """`destroy_process_group`. In a `finally` block, it tells the peers of the exception."""
        exits.close_in_order(self.communicator)

    def abort(self) -> None:
        self.communicator.close(RuntimeError(f"the process group was aborted at {call_site()}"))

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    def get_backend(self, device: torch.device) -> Any:
        return _DeviceBackend(self, torch.device(device))

    _get_backend = get_backend
    _device_types = (_CPU, torch.device("cuda"))

    def _get_sequence_number_for_group(self) -> int:
        return self.communicator.executor.issued + len(self._queue.pending)

    def _set_sequence_number_for_group(self) -> None:
        """It starts at 0 on every rank."""

    def _make(self, call: calls.Collective, results: Sequence[Any], opts: Any, timeout: Any = None) -> dist.Work:
        """Launch the call, run it now, or queue it."""
        seconds = self._seconds_in(opts, timeout)
        tensors = flatten(call.inputs if call.inputs is call.outputs else [*call.inputs, *call.outputs])
        on_gpu = [tensor for tensor in tensors if tensor.is_cuda]
        work = None
        if on_gpu:
            try:
                work = (self._gpu or self._route_for(on_gpu[0].device)).launch(call, tensors, results, opts, seconds)
            except DualplaneError as error:
                locate(error, self.communicator.monitor.number, call.__name__, call_site())
                raise
        if work is None:
            step = self._in_turn(call)
            if getattr(opts, "asyncOp", True) and not on_gpu:
                work = QueuedWork(call.__name__, results, self._queue, lambda: step(self.communicator, seconds))
                self._queue.submit(work)
                _torch.announce_in_flight(work)
            else:
                self._queue.run(call.__name__, step, self.communicator, seconds)
                work = StreamWork(results, on_gpu[0].device) if on_gpu else FinishedWork(results)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _seconds_in(self, opts: Any, timeout: Any) -> float:
        limit = getattr(opts, "timeout", timeout or opts)
        return self._allow(limit) if type(limit) is timedelta and limit > _NO_TIME else self._timeout

    def _allow(self, timeout: timedelta) -> float:
        """Its seconds, which NCCL's watchdog must not cut short."""
        self.communicator.world.groups.extend_nccl_timeout(seconds := to_seconds(timeout))
        return seconds

    def _in_turn(self, call: calls.Collective) -> Callable[..., Any]:
        return call.run if self._gpu is None else self._gpu.checks.ahead_of(call.run)

    def _route_for(self, device: torch.device) -> GpuRoute:
        if self._gpu is None:
            self.communicator.monitor.check()
            wanted = self.options.data_backend
            self._gpu = GpuRoute(self.communicator, self._queue, self._mailbox, device, wanted, self._nccl_options)
        return self._gpu

    def _post(self, name: str, post: Any, tensors: Any, peer: int | None, tag: int) -> dist.Work:
        [tensor] = _one(tensors)
        peer = None if peer is None else operator.index(peer)
        tag = operator.index(tag)
        work: dist.Work
        try:
            if tensor.is_cuda:
                messages = (self._gpu or self._route_for(tensor.device)).messages
                work = messages.make(tensor, name == "send", peer, tag)
                if self._batch is None:
                    messages.start([work])
                else:
                    self._batch.append(work)
            else:
                if self._gpu is not None:
                    self._gpu.messages.post_envelopes()
                work = post(tensor, peer, tag)
        except DualplaneError as error:
            locate(error, self.communicator.monitor.number, name, call_site())
            raise
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _end_batch(self) -> None:
        batch = self._batch
        self._batch = None
        if batch and self._gpu is not None:
            self._gpu.messages.start(batch)

    def _has_one_thread(self) -> bool:
        """Whether a blocked call is all that this rank can be doing. Any other thread might make the missing one."""
        others = [thread for thread in threading.enumerate() if not thread.name.startswith("dualplane-")]
        if self._gpu is not None and not self._gpu.is_at_rest():
            return False
        is_alone = (len(others) == 1 and not with_futures) or self.communicator.is_closed
        return is_alone and self._queue.is_at_rest() and self._mailbox.is_at_rest()

    def _drain(self, error: BaseException | None) -> None:
        self._queue.drain()
        self._mailbox.drain()


class _DeviceBackend:
    """What torch takes for a group's backend on one type of device. It has the group's methods too."""

    supports_splitting = True
    supports_shrinking = False
    supports_time_estimate = _supports_time_estimate = False

    def __init__(self, group: BackendGroup, device: torch.device) -> None:
        self._group = group
        self.supports_coalescing = device.type != "cpu"  # gloo gives a batch one Work for each message
        self.options = types.SimpleNamespace(_timeout=timedelta(seconds=group.options.timeout))

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def eager_connect_single_device(self, device: torch.device) -> None:
        """torch's sign that the script has named a `device_id`."""
        self._group.connect(device)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)


def _one(tensors: Any) -> Any:
    """A list of the call's tensor. gloo would take several for the replicas of one, and NCCL refuses them."""
    if isinstance(tensors, Tensor):
        return [tensors]
    if len(tensors) != 1:
        raise UsageError(f"this call takes one tensor, but got {len(tensors)}. Make a call for each.")
    return tensors


def _op_in(opts: Any, op: Any) -> Any:
    given = getattr(opts, "reduceOp", opts if op is None else op)
    return dist.ReduceOp.SUM if given is None or type(given) is int else given


def _root_in(opts: Any, root: int) -> int:
    return int(getattr(opts, "rootRank", root if opts is None else opts))
