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
from tests.support.gpu.network import Kernel, bytes_of, from_bytes, network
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
        self.config = types.SimpleNamespace(blocking=-(2**31))
        self._timeout = timedelta(minutes=10)
        if _IS_NCCL2:
            self.lazy_init = False


class Work(dist.Work):
    """`WorkNCCL`. It keeps the launch's tensors from being freed until a stream has waited for it."""

    def __init__(self, backend, end, inputs, outputs):
        super().__init__()
        self.end, self.began = end, time.monotonic()
        self._backend, self._stashed, self._outputs = backend, [*inputs, *outputs], outputs

    def wait(self, timeout=None):
        stream = streams.current()
        stream.wait_event(self.end)
        with device.lock:
            for tensor in self._stashed:
                memory.visit(tensor.untyped_storage(), stream)
        self._stashed = self._outputs = []
        if self._backend.is_blocking_wait:
            self.end.synchronize("wait() under TORCH_NCCL_BLOCKING_WAIT")
        return True

    def is_completed(self):
        return self.end.query()

    def get_future(self):
        for tensor in self._outputs:
            block_of(tensor).future = self.end
        future = torch.futures.Future()
        future.set_result(self._outputs)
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
        self._counts = collections.Counter()  # launches, by peer
        self.is_blocking_wait = setting("BLOCKING_WAIT", 0)
        if torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("NCCL_ALGO", "^NVLS")
        self._watchdog = Watchdog(self, store)
        if not self.is_blocking_wait:
            self._watchdog.start()

    def get_error(self):
        return self.error

    def bind(self, place):
        """nccl2's `setBoundDeviceId`: with no device it guesses one from the rank. It connects unless it is lazy."""
        if _IS_NCCL2:
            index = self.rank % torch.cuda.device_count() if place is None else place.index
            if index != device.index:
                faults.report(f"a group is bound to GPU {index}, but its rank uses GPU {device.index}")
            if not self.options.lazy_init:
                self.eager_connect_single_device(place)
                self._await_members()

    def _get_sequence_number_for_group(self):
        return self._counts[self.rank]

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
        return self._collective("all_gather", input_tensors[0], input_tensors, output_tensors[0], torch.cat, async_op)

    def reduce_scatter_base(self, output_tensor, input_tensor, reduce_op, async_op=True, **rest):
        name, combine = self._reduction(reduce_op, input_tensor)

        def own_part(shares):
            return combine(shares).chunk(self.size)[self.rank]

        return self._collective(f"{name} scattered", input_tensor, [input_tensor], [output_tensor], own_part, async_op)

    def send(self, tensors, dst, **rest):
        return self._add_to_batch(dst, 0, tensors[0])

    def recv(self, tensors, src, **rest):
        return self._add_to_batch(src, 1, tensors[0])

    def _start_coalescing(self, place):
        self._batch = collections.defaultdict(lambda: ([], []))

    def _end_coalescing(self, place):
        """`endCoalescing` has no work to return for an empty batch."""
        batch, self._batch = self._batch, None
        if not batch:
            return None
        sends = {peer: ways[0] for peer, ways in batch.items()}
        outputs = [tensor for _, recvs in batch.values() for tensor in recvs]
        forms = {
            peer: str([list(map(_form, way)) for way in (ways if self.rank < peer else ways[::-1])])
            for peer, ways in batch.items()
        }
        inputs = [tensor for tensors in sends.values() for tensor in tensors]
        launches.append(("exchange", sum(tensor.nbytes for tensor in (*inputs, *outputs))))
        return self._launch(forms, sends, inputs, outputs, lambda received: b"".join(received.values()), True)

    def _add_to_batch(self, peer, way, tensor):
        if self._batch is None:
            raise RuntimeError("a send or recv outside a batch makes a communicator of its own: it is not simulated")
        _check(tensor)
        self._batch[peer][way].append(tensor)
        return Work(self, streams.Event(), [], [])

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
        dtype, ranks = operand.dtype, range(self.size)

        def combine(received):
            return bytes_of(compute([from_bytes(received[rank], dtype) for rank in ranks]))

        forms = dict.fromkeys(ranks, f"{what} of {_form(operand)}")
        return self._launch(forms, dict.fromkeys(ranks, inputs), inputs, outputs, combine, async_op)

    def _launch(self, forms, sends, inputs, outputs, combine, async_op):
        """`collective`: an async launch goes on the communicator's stream, behind the current one."""
        if self.is_ended:
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self.rank}")
        self._require_the_main_thread()
        self.eager_connect_single_device(None)
        self._await_members()
        caller = streams.current()
        stream = self.stream if async_op else caller
        memory.follow_futures([*inputs, *outputs], caller)
        stream.wait_stream(caller)
        self._counts.update(forms.keys())
        kernel = Kernel(self, {peer: self._counts[peer] for peer in forms}, sends, outputs, combine)
        with device.lock:
            network().note_launch(self, stream, kernel.numbers, forms)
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

    def _require_the_main_thread(self):
        """The guide, "Thread Safety": no two threads may launch on one device at once. Only the launch that connects
        may come from another, since it lasts until all ranks have come, and its caller has to be able to give up."""
        if self._counts and threading.current_thread() is not threading.main_thread():
            faults.report("a launch from a helper thread has no place in the order of launches")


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
