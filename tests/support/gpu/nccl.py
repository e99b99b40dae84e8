"""ProcessGroupNCCL: what it refuses, how it uses streams, and what an abort leaves.

Names in backticks are in torch's csrc/distributed/c10d/ProcessGroupNCCL.cpp. "The guide" is NCCL's user guide.
"""

import collections
import functools
import os
import secrets
import threading
import time
import types
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from tests.support.gpu import faults, memory, streams
from tests.support.gpu.memory import block_of
from tests.support.gpu.network import ALL, Kernel, Leg, bytes_of, from_bytes, network
from tests.support.gpu.streams import device
from tests.support.gpu.watchdog import Watchdog, setting

# NCCLUtils.cpp, `ncclDataType`. It also lists float8, which needs a recent GPU and is never relied on.
_DTYPES = {torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
# `getNcclReduceOp`. NCCL's src/device/reduce_kernel.h takes fminf and fmaxf, which drop a NaN.
_KERNELS = {"SUM": torch.add, "AVG": torch.add, "PRODUCT": torch.mul, "MIN": torch.fmin, "MAX": torch.fmax}
_OP_NAMES = {int(op): name for name, op in dist.ReduceOp.RedOpType.__members__.items()}

# torch's newer backend, in c10d/nccl2/, takes the older one's name.
_IS_NCCL2 = getattr(dist, "ProcessGroupNCCL", None) is getattr(dist.distributed_c10d, "ProcessGroupNCCL2", ...)

launches = []  # of this process: what each was, and its bytes


def version():
    return tuple(map(int, os.environ.get("SIMULATED_NCCL_VERSION", "2.28.9").split(".")))


class Options:
    def __init__(self, is_high_priority_stream=False):
        self.is_high_priority_stream = is_high_priority_stream
        self.config = types.SimpleNamespace(blocking=-(2**31))
        self._timeout = timedelta(minutes=10)
        if _IS_NCCL2:
            self.lazy_init = False


class Work(dist.Work):
    """`WorkNCCL`. It keeps the launch's tensors from being freed until a stream has waited for it."""

    def __init__(self, backend, end, inputs, outputs):
        super().__init__()
        self.end, self.began = end, time.monotonic()
        self.stashed, self.outputs = [*inputs, *outputs], list(outputs)
        self.blocks_the_host = backend.is_blocking_wait

    def wait(self, timeout=None):
        stream = streams.current()
        stream.wait_event(self.end)
        with device.lock:
            for tensor in self.stashed:
                memory.visit(tensor.untyped_storage(), stream)
        self.stashed = self.outputs = []
        if self.blocks_the_host:
            self.end.synchronize("the wait() of a barrier, or under TORCH_NCCL_BLOCKING_WAIT")
        return True

    def is_completed(self):
        return self.end.query()

    def result(self):
        return self.outputs

    def get_future(self):
        for tensor in self.outputs:
            block_of(tensor).future = self.end
        future = torch.futures.Future()
        future.set_result(self.outputs)
        return future


class ProcessGroupNCCL:
    """One communicator, with a stream and a watchdog of its own."""

    Options = Options
    get_runtime_nccl_version = staticmethod(version)
    supports_splitting = False
    supports_coalescing = True

    def __init__(self, store, rank, size, options, place=None):
        self.options, self.rank, self.size, self.error = options, rank, size, ErrorType.SUCCESS
        self.stream, self.name, self.members = streams.Stream(), None, None
        self.is_ended = False
        self.algorithms = None  # NCCL_ALGO, as it was when the communicator was made
        self._store, self._batch = store, None
        self.kernels = []  # those that have started, and not finished
        self._is_shut_down = False
        self._counts = collections.Counter()  # legs, by peer and lane
        self._is_bound = False
        self.is_blocking_wait = setting("BLOCKING_WAIT", 0)
        if torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("NCCL_ALGO", "^NVLS")
        self._watchdog = Watchdog(self, store)
        if not self.is_blocking_wait:
            self._watchdog.start()

    def get_error(self):
        return self.error

    def set_timeout(self, timeout):
        self.options._timeout = timeout

    def bind(self, place):
        """nccl2's `setBoundDeviceId`: with no device it guesses one from the rank. It connects unless it is lazy."""
        self._is_bound = place is not None
        if _IS_NCCL2:
            index = self.rank % torch.cuda.device_count() if place is None else place.index
            if index != device.index:
                faults.report(f"a group is bound to GPU {index}, but its rank uses GPU {device.index}")
            if not self.options.lazy_init:
                self.eager_connect_single_device(place)
                self._await_members()

    def _get_sequence_number_for_group(self):
        return self._counts[self.rank, ALL]

    def _set_sequence_number_for_group(self):
        """NCCL starts at 0."""

    def abort(self):
        """NCCL's src/device/primitives.h, `checkAbort`: a kernel stops waiting, and goes on with what it has."""
        self.is_ended = True
        self.error = ErrorType.COMM_ERROR if _IS_NCCL2 else self.error
        if self.members is not None:
            network().forget(self)
            device.stir()

    def shutdown(self):
        """The guide, "Finalizing a communicator": it waits for every kernel, also one that is stuck.

        NCCL's src/init.cc, `ncclCommFinalize`: a second one is an error, and torch has no lock against it.
        """
        if self._is_shut_down:
            faults.report("a communicator is shut down twice")
        self._is_shut_down = True
        while not self.is_ended and self.stream.jobs:
            time.sleep(0.01)
        self.is_ended = True

    def eager_connect_single_device(self, place):
        """`initNCCLComm`. A communicator that is not blocking goes on connecting in the background."""
        if self.algorithms is None:
            self.algorithms = os.environ.get("NCCL_ALGO", "")
            self._store.set(f"member/{self.rank}", f"{network().address} {secrets.token_hex(4)} {_identity()}")
        if self.options.config.blocking != 0:
            self._await_members()

    def _await_members(self):
        """NCCLUtils.cpp, `NCCLComm::waitReady`, holds the lock that an abort needs, so no abort ends this wait."""
        keys, deadline = [f"member/{rank}" for rank in range(self.size)], time.monotonic() + 60
        while self.members is None and not self._store.check(keys):
            if time.monotonic() > deadline:
                raise dist.DistBackendError("NCCL error: a rank did not connect")
            time.sleep(0.002)
        if self.members is None:
            addresses, tokens, gpus = zip(*(self._store.get(key).decode().split() for key in keys), strict=True)
            if len(set(gpus)) < self.size:
                raise dist.DistBackendError("NCCL error: Duplicate GPU detected")
            self.name, self.members = tokens[0], addresses

    def broadcast(self, tensors, root_rank, async_op=True, **rest):
        what = f"broadcast from {root_rank}"
        reads = tensors if self.rank == root_rank else []
        return self._collective(what, tensors[0], reads, [] if reads else tensors, lambda all: all[root_rank], async_op)

    def allreduce(self, tensors, reduce_op, async_op=True, **rest):
        return self.reduce(tensors, reduce_op, None, async_op)

    def reduce(self, tensors, reduce_op, root_rank, async_op=True, **rest):
        name, combine = self._reduction(reduce_op, tensors[0])
        writes = tensors if root_rank in (None, self.rank) else []
        return self._collective(f"{name} to {root_rank}", tensors[0], tensors, writes, combine, async_op)

    def allgather_base(self, output_tensor, input_tensor, async_op=True, **rest):
        if output_tensor.dtype != input_tensor.dtype or output_tensor.numel() != input_tensor.numel() * self.size:
            raise ValueError("output tensor size must be equal to world_size times input tensor size")
        return self._collective("all_gather", input_tensor, [input_tensor], [output_tensor], torch.cat, async_op)

    def allgather(self, output_tensors, input_tensors, async_op=True, **rest):
        """Parts of different sizes go as one broadcast each."""
        [outputs], [part] = output_tensors, input_tensors
        form = f"all_gather of {list(map(_form, outputs))}"
        return self._exchange("all_gather", lambda peer: form, [part] * self.size, outputs, async_op)

    def reduce_scatter_base(self, output_tensor, input_tensor, reduce_op, async_op=True, **rest):
        if output_tensor.dtype != input_tensor.dtype or output_tensor.numel() * self.size != input_tensor.numel():
            raise ValueError("input tensor must be the same size as output size times world size")
        name, combine = self._reduction(reduce_op, input_tensor)

        def own_part(shares):
            return combine(shares).view(self.size, output_tensor.numel())[self.rank]

        return self._collective(f"{name} scattered", input_tensor, [input_tensor], [output_tensor], own_part, async_op)

    def reduce_scatter(self, output_tensors, input_tensors, reduce_op, async_op=True, **rest):
        """Parts of different sizes go as one reduction each."""
        [output], [parts] = output_tensors, input_tensors
        name, combine = self._reduction(reduce_op, output)
        form = f"{name} scattered of {list(map(_form, parts))}"
        return self._exchange(name, lambda peer: form, parts, [output], async_op, _on_tensors(combine, output.dtype))

    def gather(self, output_tensors, input_tensors, root_rank, async_op=True, **rest):
        [part], outputs = input_tensors, output_tensors[0] if self.rank == root_rank else []
        sends = [part if peer == root_rank else None for peer in range(self.size)]
        return self._exchange(
            "gather", lambda peer: f"gather to {root_rank} of {_form(part)}", sends, outputs, async_op
        )

    def scatter(self, output_tensors, input_tensors, root_rank, async_op=True, **rest):
        form = f"scatter from {root_rank} of {_form(output_tensors[0])}"
        sends = input_tensors[0] if self.rank == root_rank else [None] * self.size
        return self._exchange("scatter", lambda peer: form, sends, output_tensors, async_op)

    def alltoall(self, output_tensors, input_tensors, async_op=True, **rest):
        def form(peer):
            ways = [_form(input_tensors[peer]), _form(output_tensors[peer])]
            return f"all_to_all of {ways if self.rank < peer else ways[::-1]}"

        return self._exchange("all_to_all", form, input_tensors, output_tensors, async_op)

    def alltoall_base(self, output, input, output_split_sizes, input_split_sizes, async_op=True, **rest):
        """Utils.hpp, `checkSplitSizes`."""

        def parts(whole, sizes):
            _check(whole)
            if not sizes and len(whole) % self.size:
                raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
            return whole.split(sizes or [len(whole) // self.size] * self.size)

        return self.alltoall(parts(output, output_split_sizes), parts(input, input_split_sizes), async_op)

    def allreduce_coalesced(self, tensors, reduce_op, async_op=True, **rest):
        """`check_gpu_tensors_same_device`."""
        if len({tensor.dtype for tensor in tensors}) > 1:
            raise TypeError("Tensors must have identical type")
        return _joined([self.allreduce([tensor], reduce_op, async_op) for tensor in tensors])

    def allgather_into_tensor_coalesced(self, outputs, inputs, async_op=True, **rest):
        return _joined([self.allgather_base(*pair, async_op) for pair in zip(outputs, inputs, strict=True)])

    def reduce_scatter_tensor_coalesced(self, outputs, inputs, reduce_op, async_op=True, **rest):
        pairs = zip(outputs, inputs, strict=True)
        return _joined([self.reduce_scatter_base(*pair, reduce_op, async_op) for pair in pairs])

    def barrier(self, **rest):
        """An all_reduce of one element, which `WorkNCCL::wait` also waits for on the host."""
        with streams.unseen():
            token = torch.zeros(1)
        memory.allocate(token)
        work = self._collective("barrier", token, [token], [token], lambda shares: shares[0], True)
        work.blocks_the_host = True
        return work

    def send(self, tensors, dst, **rest):
        return self._add_to_batch(dst, self.rank, tensors[0])

    def recv(self, tensors, src, **rest):
        return self._add_to_batch(src, src if src != self.rank else None, tensors[0])

    def _start_coalescing(self, place):
        self._batch = []

    def _end_coalescing(self, place):
        """`endCoalescing` has no work to return for an empty batch."""
        batch, self._batch = self._batch, None
        if not batch:
            return None
        inputs = [tensor for _, lane, tensor in batch if lane == self.rank]
        launches.append(("exchange", sum(tensor.nbytes for _, _, tensor in batch)))
        recvs = sorted((entry for entry in batch if entry[1] != self.rank), key=lambda entry: entry[1] is None)
        legs = [Leg(peer, lane, _form(tensor), []) for peer, lane, tensor in recvs if lane is not None]
        legs += [Leg(peer, lane, _form(tensor), [tensor]) for peer, lane, tensor in batch if lane == self.rank]
        return self._launch(legs, inputs, [tensor for _, _, tensor in recvs], b"".join, True)

    def _add_to_batch(self, peer, lane, tensor):
        """`pointToPoint`. What a rank receives from itself has no lane: it comes of the send in the same batch."""
        _check(tensor)
        if self._batch is not None:
            self._batch.append((peer, lane, tensor))
            return Work(self, streams.Event(), [], [])
        if not (_IS_NCCL2 or self._is_bound):
            raise RuntimeError("a send or recv outside a batch makes a communicator of its own: it is not simulated")
        self._batch = [(peer, lane, tensor)]
        return self._end_coalescing(None)

    def _reduction(self, reduce_op, tensor):
        name, size = _OP_NAMES[reduce_op.op()], self.size
        if name not in _KERNELS or (tensor.dtype == torch.bool and name == "AVG"):
            raise ValueError(f"Cannot use ReduceOp.{name} with NCCL for {tensor.dtype}")

        def combine(shares):
            total = functools.reduce(_KERNELS[name], shares)
            return (total / size).to(total.dtype) if name == "AVG" else total

        return name, combine

    def _collective(self, what, operand, inputs, outputs, compute, async_op):
        """`compute` makes the outputs, end to end, of every rank's flat input."""
        for tensor in (operand, *outputs):
            _check(tensor)
        launches.append((what, operand.nbytes))
        legs = [Leg(peer, ALL, f"{what} of {_form(operand)}", inputs) for peer in range(self.size)]
        return self._launch(legs, inputs, outputs, _on_tensors(compute, operand.dtype), async_op)

    def _exchange(self, what, form_for, sends, outputs, async_op, combine=b"".join):
        """A collective in which each peer is sent a tensor of its own, or None."""
        inputs = [tensor for tensor in sends if tensor is not None]
        for tensor in (*inputs, *outputs):
            _check(tensor)
        launches.append((what, sum(tensor.nbytes for tensor in inputs)))
        legs = [Leg(peer, ALL, form_for(peer), [] if part is None else [part]) for peer, part in enumerate(sends)]
        return self._launch(legs, inputs, outputs, combine, async_op)

    def _launch(self, legs, inputs, outputs, combine, async_op):
        """`collective`: an async launch goes on the communicator's stream, behind the current one."""
        if self.is_ended:
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self.rank}")
        if all(self._counts[leg.peer, leg.lane] for leg in legs):
            _require_the_main_thread()
        self.eager_connect_single_device(None)
        self._await_members()
        caller = streams.current()
        stream = self.stream if async_op else caller
        memory.follow_futures([*inputs, *outputs], caller)
        stream.wait_stream(caller)
        numbers = []
        for leg in legs:
            self._counts[leg.peer, leg.lane] += 1
            numbers.append(self._counts[leg.peer, leg.lane])
        kernel = Kernel(self, legs, numbers, outputs, combine)
        with device.lock:
            network().note_launch(self, stream, kernel)
            stream.enqueue(kernel.start)
            stream.enqueue(kernel.finish, kernel.is_ready)
            for tensors, is_write in ((inputs, False), (outputs, True)):
                for tensor in tensors:
                    block_of(tensor).recorded.add(self.stream)
                    memory.access(tensor, stream, is_write, "NCCL")
        work = Work(self, stream.record_event(), inputs, outputs)
        network().latest[self] = work.end
        if not self.is_blocking_wait:
            self._watchdog.pending.append(work)
        return work


def _require_the_main_thread():
    """The guide, "Thread Safety": no two threads may launch on one device at once. Only a launch that connects may
    come from another, since it lasts until its peers have come, and its caller has to be able to give up."""
    if threading.current_thread() is not threading.main_thread():
        faults.report("a launch from a helper thread has no place in the order of launches")


def _on_tensors(compute, dtype):
    return lambda received: bytes_of(compute([from_bytes(data, dtype) for data in received]))


def _joined(works):
    """The work of launches that went on one stream."""
    for work in works[-2::-1]:
        works[-1].stashed += work.stashed
        works[-1].outputs = [*work.outputs, *works[-1].outputs]
    return works[-1]


def _identity():
    """NCCL's src/init.cc, `initTransportsRank`: up to 2.29 it tells GPUs apart by their bus, and from 2.30 by their
    UUID, or not at all under NCCL_MULTI_RANK_GPU_ENABLE."""
    gpu, host = torch.cuda.get_device_properties(), os.environ.get("NCCL_HOSTID", "")
    if version() < (2, 30):
        return f"{host}/{gpu.pci_bus_id}"
    return f"{host}/{os.getpid() if os.environ.get('NCCL_MULTI_RANK_GPU_ENABLE') == '1' else gpu.uuid}"


def _check(tensor):
    """`check_gpu_single_tensor`, and NCCLUtils.cpp, `getNcclDataType`."""
    if tensor.layout != torch.strided or block_of(tensor) is None:
        raise ValueError("Tensors must be CUDA and dense")
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        raise ValueError("Tensors must be contiguous")
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")


def _form(tensor):
    return f"{tensor.numel()} x {tensor.dtype}"
