"""A stand-in for ProcessGroupNCCL that raises wherever the real one would raise, hang or corrupt memory.

It replaces only the process group, so dualplane's own routing, packing and launch code runs above it. Launches on all
communicators pass through one queue for each pair of processes, which shows up any difference in their order.
"""

import collections
import contextlib
import functools
import queue
import secrets
import threading
from multiprocessing.connection import Client, Listener

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from dualplane import _torch
from dualplane.world import devices, groups
from tests.support import fake_device

_DTYPES = {torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_KERNELS = {"SUM": torch.add, "AVG": torch.add, "PRODUCT": torch.mul, "MIN": torch.fmin, "MAX": torch.fmax}

launches = []  # of this process: what each was, and its bytes


class NcclError(RuntimeError):
    pass


def install():
    """Give every context that this process opens from now on the fake device and the strict NCCL."""
    fake_device.install()
    post = _Post()
    make_group, make_default = _torch.make_group, groups.Groups.make_default

    def make_any_group(backend, store, rank, size, seconds):
        if backend == "nccl":
            return StrictNccl(post, store, rank, size)
        return make_group(backend, store, rank, size, seconds)

    _torch.make_group = make_any_group
    groups.Groups.make_default = lambda self, backend: make_default(self, "gloo")
    devices.choose_device = lambda wanted, *_: wanted or fake_device.DEVICE
    devices.nccl_identity = lambda device: post.address if device == fake_device.DEVICE else None


class StrictNccl(dist.ProcessGroup):
    """Any thread may connect, but only the main one may launch."""

    group_name = ""

    def __init__(self, post, store, rank, size):
        super().__init__(rank, size)
        self.error = ErrorType.SUCCESS  # what the watchdog has found
        self._post, self._store, self._ended, self._batch = post, store, False, None
        store.set(f"member/{rank}", f"{post.address} {secrets.token_hex(4)}")

    def broadcast(self, tensor, src):
        tensor, src = _only(tensor), getattr(src, "rootRank", src)
        return self._write(tensor, self._collective(f"broadcast from {src}", tensor)[src])

    def allreduce(self, tensor, op=dist.ReduceOp.SUM):
        return self.reduce(tensor, None, getattr(op, "reduceOp", op))

    def reduce(self, tensor, dst, op):
        tensor = _only(tensor)
        name = next((name for name in _KERNELS if op == getattr(dist.ReduceOp, name)), None)
        if name is None or (tensor.dtype == torch.bool and name == "AVG"):
            raise NcclError(f"NCCL has no such op for {tensor.dtype}")
        total = functools.reduce(_KERNELS[name], self._collective(f"{name} to {dst}", tensor))
        total = (total / self.size()).to(total.dtype) if name == "AVG" else total
        return self._write(tensor, total if dst in (None, self.rank()) else tensor)

    def all_gather_single(self, whole, part, options=None):
        _check(whole)
        if whole.dtype != part.dtype or whole.numel() != part.numel() * self.size():
            raise NcclError("output tensor size must be equal to world_size times input tensor size")
        return self._write(whole, torch.cat(self._collective("all_gather", part)))

    _allgather_base = all_gather_single

    def send(self, tensors, peer, tag):
        self._add_to_batch("send", _only(tensors), peer)

    def recv(self, tensors, peer, tag):
        self._add_to_batch("recv", _only(tensors), peer)

    def _start_coalescing(self, device):
        self._batch = collections.defaultdict(lambda: {"send": [], "recv": []})

    def _end_coalescing(self, device):
        batch, self._batch = self._batch, None
        tensors = [tensor for ways in batch.values() for way in ways.values() for tensor in way]
        if not tensors:
            raise NcclError("a coalesced launch is empty, so there is no work to wait for")
        self._begin("exchange", tensors)
        forms = {peer: [list(map(_form, way)) for way in ways.values()] for peer, ways in batch.items()}
        for peer, ways in batch.items():
            self._tell(peer, f"exchange {forms[peer]}", ways["send"])
        for peer, ways in batch.items():
            arrived = self._read(peer, self._await_letter(peer), f"exchange {forms[peer][::-1]}")
            for tensor, data in zip(ways["recv"], arrived, strict=True):
                self._write(tensor, _from_bytes(data, tensor.dtype))
        return _torch.finished_work(tensors)

    def _get_backend(self, device):
        return self

    def eager_connect_single_device(self, device):
        return self._members

    def get_error(self):
        return self.error

    def _wait_for_pending_works(self):
        """Launches here are over when they return."""

    def _set_group_name(self, name):
        self.group_name = name

    def getBackendName(self):
        return "nccl"

    def abort(self):
        self._ended = True

    shutdown = abort

    @functools.cached_property
    def _members(self):
        """Each rank's address, and a token. Rank 0's token names the communicator."""
        return [self._store.get(f"member/{rank}").decode().split() for rank in range(self.size())]

    def _add_to_batch(self, way, tensor, peer):
        if self._batch is None:
            raise NcclError(f"a {way} outside a batch makes a communicator of its own, and blocks until the peer comes")
        self._batch[peer][way].append(tensor)

    def _begin(self, what, tensors):
        if self._ended:
            raise NcclError("the communicator was aborted")
        if threading.current_thread() is not threading.main_thread():
            raise NcclError("a launch from a helper thread has no place in the order of launches")
        for tensor in tensors:
            _check(tensor)
        launches.append((what, sum(tensor.nbytes for tensor in tensors)))

    def _collective(self, what, tensor):
        """Every rank's operand, flat."""
        self._begin(what, [tensor])
        what, ranks = f"{what} of {_form(tensor)}", range(self.size())
        for peer in ranks:
            self._tell(peer, what, [tensor])
        letters = [self._await_letter(peer) for peer in ranks]
        return [_from_bytes(self._read(peer, letters[peer], what)[0], tensor.dtype) for peer in ranks]

    def _tell(self, peer, what, tensors):
        name = self._members[0][1]
        data = [tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes() for tensor in tensors]
        self._post.send(self._members[peer][0], (name, what, data))

    def _await_letter(self, peer):
        inbox = self._post.inbox(self._members[peer][0])
        while not self._ended:
            with contextlib.suppress(queue.Empty):
                return inbox.get(timeout=0.05)
        raise NcclError("the communicator was aborted")

    def _read(self, peer, letter, what):
        name, theirs, data = letter
        if name != self._members[0][1]:
            raise NcclError(f"ranks launch in different orders: rank {peer} is on another communicator")
        if theirs != what:
            raise NcclError(f"launches differ: {what} here, and {theirs} on rank {peer}")
        return data

    @staticmethod
    def _write(tensor, values):
        tensor.data.view(-1).copy_(values.view(-1))
        return _torch.finished_work([tensor])


def _only(tensors):
    [tensor] = [tensors] if isinstance(tensors, torch.Tensor) else tensors
    return tensor


def _check(tensor):
    if tensor.layout != torch.strided or not fake_device.is_on_device(tensor):
        raise NcclError("Tensors must be CUDA and dense")
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        raise NcclError("Tensors must be contiguous")
    if tensor.dtype not in _DTYPES:
        raise NcclError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")


def _form(tensor):
    return f"{tensor.numel()} x {tensor.dtype}"


def _from_bytes(data, dtype):
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)


class _Post:
    """Ordered mail between the processes of a test, over Unix sockets. Sending never waits for the reader."""

    def __init__(self):
        self.address = f"\0strict-nccl-{secrets.token_hex(8)}"
        self._listener = Listener(self.address, backlog=16)
        self._lock, self._lines, self._inboxes = threading.Lock(), {}, {}
        threading.Thread(target=self._accept, daemon=True).start()

    def inbox(self, sender):
        return self._inboxes.setdefault(sender, queue.SimpleQueue())

    def send(self, address, letter):
        if address == self.address:
            return self.inbox(address).put(letter)
        with self._lock, contextlib.suppress(OSError):  # like NCCL, it does not notice a death
            if address not in self._lines:
                self._lines[address] = Client(address)
            self._lines[address].send((self.address, letter))

    def _accept(self):
        while True:
            threading.Thread(target=self._read, args=(self._listener.accept(),), daemon=True).start()

    def _read(self, line):
        with contextlib.suppress(EOFError, OSError):
            while True:
                sender, letter = line.recv()
                self.inbox(sender).put(letter)
