"""ProcessGroupNCCL: what it refuses, how it uses streams, what an abort leaves, and what its watchdog does.

Names in backticks are in torch's csrc/distributed/c10d/ProcessGroupNCCL.cpp. "The guide" is NCCL's user guide.
"""

import collections
import ctypes
import functools
import os
import secrets
import threading
import time
import types
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType, FakeProcessGroup

from tests.support.gpu import faults, memory, streams
from tests.support.gpu.memory import Region, block_of
from tests.support.gpu.post import Post
from tests.support.gpu.streams import device

# NCCLUtils.cpp, `ncclDataType`. It also lists float8, which needs a recent card and is never relied on.
_DTYPES = {torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
# `getNcclReduceOp`. NCCL's src/device/reduce_kernel.h takes fminf and fmaxf, which drop a NaN.
_KERNELS = {"SUM": torch.add, "AVG": torch.add, "PRODUCT": torch.mul, "MIN": torch.fmin, "MAX": torch.fmax}
_OP_NAMES = {int(op): name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_DUMP_SIGNAL = "exception_dump"
_WATCHDOG_SECONDS = 0.1
_SIGABRT = 134

# torch's newer backend, in c10d/nccl2/, takes the older one's name.
_IS_NCCL2 = getattr(dist, "ProcessGroupNCCL", None) is getattr(dist.distributed_c10d, "ProcessGroupNCCL2", ...)

launches = []  # of this process: what each was, and its bytes
_backends = {}  # by process group
_works = collections.deque(maxlen=1000)  # C++ holds only its own half of a Python object


def version():
    return tuple(map(int, os.environ.get("SIMULATED_NCCL_VERSION", "2.28.9").split(".")))


def install():
    """The backend is no C++ one, so a process group's methods look for it first, and its operators come here."""
    for module in (dist, dist.distributed_c10d):
        module.ProcessGroupNCCL = module.ProcessGroupNCCL2 = ProcessGroupNCCL
    dist.distributed_c10d._NCCL_AVAILABLE = True
    group, real = dist.ProcessGroup, dict(vars(dist.ProcessGroup))

    def register(self, place, kind, backend=None):
        if isinstance(backend, ProcessGroupNCCL):
            _backends[self] = backend
            backend.bind(self.bound_device_id)
            real["_register_backend"].__get__(self)(place, kind, _placeholder(backend.rank, backend.size))
        else:
            real["_register_backend"].__get__(self)(place, kind, backend)

    def get(self, place):
        is_nccl = place.type == "cuda" and self in _backends
        return _backends[self] if is_nccl else real["_get_backend"].__get__(self)(place)

    def forwarding(name, is_for_all):
        def method(self, *args):
            if is_for_all or self not in _backends:
                result = real[name].__get__(self)(*args)
            return getattr(_backends[self], name)(*args) if self in _backends else result

        method.__code__ = method.__code__.replace(co_name=name)  # or pybind takes it for an override, and calls it
        return method

    group._register_backend, group._get_backend = register, get
    for name in ("abort", "shutdown"):
        setattr(group, name, forwarding(name, is_for_all=True))
    for name in ("_start_coalescing", "_end_coalescing"):
        setattr(group, name, forwarding(name, is_for_all=False))


def _placeholder(rank, size):
    """What C++ asks for a group's rank, size and name."""
    return FakeProcessGroup._create_internal(rank, size)


def dispatch(call):
    """Run one of c10d's operators."""
    arguments = call.arguments
    backend = _backends.get(group := dist.ProcessGroup.unbox(arguments["process_group"]))
    has_gloo = torch.device("cpu") in group._device_types
    if backend is not None and (call.on_device or not has_gloo):
        work = getattr(backend, call.op._opname.strip("_"))(**arguments)
        _works.append(work)
        return work.boxed() if len(call.traits.returned) == 1 else (next(iter(arguments.values())), work.boxed())
    if not call.on_device:
        return call.run()
    streams.current().synchronize("gloo's copy of a device tensor")
    result = call.run()
    dist.Work.unbox(result if len(call.traits.returned) == 1 else result[-1]).wait()
    return result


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
    _made = 0

    def __init__(self, store, rank, size, options, place=None):
        self.options, self.rank, self.size, self.error = options, rank, size, ErrorType.SUCCESS
        self.stream, self.name, self.members = streams.Stream(), None, None
        self.is_ended = False
        self.algorithms = None  # NCCL_ALGO, as it was when the communicator was made
        self._store, self._batch, self._pending = store, None, []
        self._kernels = []  # those that have started, and not finished
        self._is_shut_down = False
        self._counts = collections.Counter()  # launches, by peer
        self._read_settings()
        if not self.is_blocking_wait:
            threading.Thread(target=self._watch, name="simulated-watchdog", daemon=True).start()

    def _read_settings(self):
        """The constructors of `ProcessGroupNCCL`, its `Watchdog` and its `HeartbeatMonitor`."""

        def setting(name, default):
            return int(os.environ.get(f"TORCH_NCCL_{name}", default))

        self.is_blocking_wait = setting("BLOCKING_WAIT", 0)
        debugs = setting("DESYNC_DEBUG", 0) or dist.get_debug_level() == dist.DebugLevel.DETAIL
        self._kills = setting("ASYNC_ERROR_HANDLING", 3) in (1, 3) or debugs
        self._rethrows = setting("RETHROW_CUDA_ERRORS", 1)
        self._dump_seconds = 4 * setting("WAIT_TIMEOUT_DUMP_MILSEC", 15_000) / 1000
        self._root = self._store
        while isinstance(self._root, dist.PrefixStore):
            self._root = self._root.underlying_store
        ProcessGroupNCCL._made += 1
        if self._made == 1 and setting("DUMP_ON_TIMEOUT", 1) and self._root.check([_DUMP_SIGNAL]):
            faults.report("the heartbeat monitor finds an old dump signal in the store, and acts on it")
        if torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("NCCL_ALGO", "^NVLS")

    def _watch(self):
        """`Watchdog::runLoop`. It drops failed work like finished work, though the kernel is still stuck."""
        while not self.is_ended or self._pending:
            time.sleep(_WATCHDOG_SECONDS)
            for work in list(self._pending):
                if device.error is not None:
                    return os._exit(_SIGABRT) if self._rethrows else None
                is_late = time.monotonic() - work.began > self.options._timeout.total_seconds()
                is_cut_off = self._has_lost_a_socket()
                if (is_late or is_cut_off) and not work.end.has_happened() and not self.is_ended:
                    self.fail(ErrorType.TIMEOUT if is_late else ErrorType.COMM_ERROR)
                if is_late or is_cut_off or work.end.has_happened():
                    self._pending.remove(work)

    def _has_lost_a_socket(self):
        """NCCL's src/misc/socket.cc, `socketProgress`: a peer that has died or aborted, and whose data is still needed,
        is an error. Only ranks on different hosts have sockets, and NVLink notices nothing."""
        return "NCCL_HOSTID" in os.environ and any(kernel.waits_for_the_departed() for kernel in list(self._kernels))

    def fail(self, error):
        self.error = error
        self._root.set(_DUMP_SIGNAL, bytes(4))
        if self._kills:
            faults.report("the watchdog is going to end the process")
        time.sleep(self._dump_seconds)
        if self._kills:
            os._exit(_SIGABRT)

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
            _network().forget(self)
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
            self._store.set(f"member/{self.rank}", f"{_network().address} {secrets.token_hex(4)} {_identity()}")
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
            addresses, tokens, cards = zip(*(self._store.get(key).decode().split() for key in keys), strict=True)
            if len(set(cards)) < self.size:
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
        return self._launch(forms, sends, inputs, outputs, lambda letters: b"".join(letters.values()), True)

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

        def combine(letters):
            return _bytes_of(compute([_from_bytes(letters[rank], dtype) for rank in ranks]))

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
            _network().note_launch(self, stream, kernel.numbers, forms)
            stream.enqueue(kernel.start)
            stream.enqueue(kernel.finish, kernel.is_ready)
            for tensors, is_write in ((inputs, False), (outputs, True)):
                for tensor in tensors:
                    block_of(tensor).recorded.add(self.stream)
                    memory.access(tensor, stream, is_write, "NCCL")
        work = Work(self, stream.record_event(), inputs, outputs)
        _network().latest[self] = work.end
        self._pending += [] if self.is_blocking_wait else [work]
        return work

    def _require_the_main_thread(self):
        """The guide, "Thread Safety": no two threads may launch on one device at once. Only the launch that connects
        may come from another, since it lasts until all ranks have come, and its caller has to be able to give up."""
        if self._counts and threading.current_thread() is not threading.main_thread():
            faults.report("a launch from a helper thread has no place in the order of launches")


class Kernel:
    """One launch, as two jobs: it sends this rank's share, and ends when all of its peers' have come."""

    def __init__(self, backend, numbers, sends, outputs, combine):
        self._backend, self.numbers, self._combine = backend, numbers, combine
        self._sends = {peer: list(map(Region.of, tensors)) for peer, tensors in sends.items()}
        self._outputs = list(map(Region.of, outputs))
        self._unsent = set(sends)
        self._keys = {peer: (backend.name, peer, number) for peer, number in numbers.items()}

    def start(self):
        """A kernel that starts after an abort sends garbage, which its peers take for data."""
        backend = self._backend
        backend._kernels.append(self)
        for peer, regions in self._sends.items():
            data = b"".join(_bytes_of(region.tensor()) for region in regions)
            data = bytes([memory.GARBAGE]) * len(data) if backend.is_ended else data
            key = backend.name, backend.rank, self.numbers[peer]
            _network().send_data(backend.members[peer], key, data, functools.partial(self._sent, peer))

    def _sent(self, peer):
        self._unsent.discard(peer)
        device.stir()

    def is_ready(self):
        letters = _network().letters
        return self._backend.is_ended or (not self._unsent and all(key in letters for key in self._keys.values()))

    def waits_for_the_departed(self):
        backend, network = self._backend, _network()
        gone = {peer for peer in self._keys if network.has_left(backend, peer)}
        return any(self._keys[peer] not in network.letters for peer in gone)

    def finish(self):
        self._backend._kernels.remove(self)
        outputs = [region.tensor() for region in self._outputs]
        letters = {peer: _network().letters.pop(key, None) for peer, key in self._keys.items()}
        for tensor in outputs:
            memory.spoil(tensor)
        if outputs and not self._backend.is_ended:
            data, at = self._combine(letters), 0
            for tensor in outputs:
                ctypes.memmove(tensor.data_ptr(), data[at : at + tensor.nbytes], min(tensor.nbytes, len(data) - at))
                at += tensor.nbytes


class Network:
    """This process's side of all its communicators."""

    def __init__(self):
        self.letters = {}  # data that has come, by communicator, sender and launch
        self.latest = {}  # the end of each communicator's last launch
        self._post = Post(lambda kind, *body: getattr(self, kind)(*body))
        self.address = self._post.address
        self._is_ordered = os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") == "1"  # NCCL reads it once
        self._previous = {}  # by a peer's address: the last launch that it was to take part in
        self._claims = {}
        self._live = {}
        self._aborted = set()  # communicators, each with the rank that has aborted it

    def send_data(self, address, key, data, when_sent):
        if address == self.address:
            self.letters[key] = data
            when_sent()
        else:
            self._post.send(address, ("receive_data", key, data), when_sent)

    def receive_data(self, key, data):
        self.letters[key] = data
        device.stir()

    def note_launch(self, backend, stream, numbers, forms):
        """The guide, "Using multiple NCCL communicators concurrently": all ranks must launch in one order, and their
        kernels keep to it only if streams or NCCL_LAUNCH_ORDER_IMPLICIT see to that."""
        others = [end for other, end in self.latest.items() if other is not backend and not other.is_ended]
        if not self._is_ordered and not all(stream.follows(end.stream, end.tick) for end in others):
            faults.report("two communicators may run at once, and NCCL_LAUNCH_ORDER_IMPLICIT is not set")
        self._live[backend.name] = backend
        for peer, number in numbers.items():
            if (address := backend.members[peer]) != self.address:
                claim = self._previous.get(address, ("nothing", 0)), forms[peer]
                self._previous[address] = backend.name, number
                self._post.send(address, ("compare", (backend.name, backend.rank, number), claim))
                self.compare((backend.name, peer, number), claim)

    def compare(self, key, claim):
        """Each launch is described by both of its ends, whichever comes first."""
        first = self._claims.setdefault(key, claim)
        if first is claim:
            return
        del self._claims[key]
        if first[1] != claim[1]:
            faults.report(f"launches differ: {' and '.join(sorted([first[1], claim[1]]))}")
        elif None not in (first[0], claim[0]) and first[0] != claim[0]:
            faults.report("ranks launch in different orders")
        else:
            return
        self._live[key[0]].abort()  # a real one would hang

    def forget(self, backend):
        """The peers may have launched more or less on a communicator than this rank had when it aborted it."""
        self._previous.update(dict.fromkeys(backend.members))
        for address in set(backend.members) - {self.address}:
            self._post.send(address, ("hear_of_abort", backend.name, backend.rank))

    def hear_of_abort(self, name, rank):
        self._aborted.add((name, rank))

    def has_left(self, backend, peer):
        return backend.members[peer] in self._post.departed or (backend.name, peer) in self._aborted


_network = functools.cache(Network)


def _identity():
    """NCCL's src/init.cc, `initTransportsRank`: up to 2.29 it tells GPUs apart by their bus, and from 2.30 by their
    UUID, or not at all under NCCL_MULTI_RANK_GPU_ENABLE."""
    card, host = torch.cuda.get_device_properties(), os.environ.get("NCCL_HOSTID", "")
    if version() < (2, 30):
        return f"{host}/{card.pci_bus_id}"
    return f"{host}/{os.getpid() if os.environ.get('NCCL_MULTI_RANK_GPU_ENABLE') == '1' else card.uuid}"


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


def _bytes_of(tensor):
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def _from_bytes(data, dtype):
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
