"""torch's operators on device tensors, as launches on the current stream.

torch's notes/cuda.rst, "Asynchronous execution": an operator is enqueued, and runs later. Here it returns tensors full
of garbage, which a job fills. On a stream that has nothing pending, the seed may let it finish at once.
"""

import contextlib
import functools
import struct
import threading
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.gpu import c10d, memory, streams
from tests.support.gpu.memory import Region, block_of
from tests.support.gpu.streams import device, unseen

aten = torch.ops.aten
CPU = torch.device("cpu")
HOST = torch.device("cpu", 0)  # C++ takes the device for "cpu", so this is how Python asks for the host
_LATE_SHARE = 0.1  # of the launches on an idle stream. All that follow such a one are late too.
_TAKES_HOST_TENSORS = {"index", "index_put", "index_put_", "_index_put_impl_", "_foreach_copy_", "is_same_size"}
_MADE_OF_OTHERS = {"_c10d_functional", "fsdp"}  # their operators only call a group's methods, and ATen's operators
_Generator, _empty = torch.Generator, torch.empty


class Caller(threading.local):
    """Where the tensors go that this thread makes from nothing, on what C++ calls the CPU."""

    place = None  # "host", "device", or unknown: such a tensor is on the device once it meets one that is
    reads_directly = False  # C++ takes its tensors for the host's, so no launch may finish late


class Philox:
    """The device's default generator: a seed, and an offset that each launch advances on the host."""

    seed, offset = 0, 0

    def get_state(self, on=None):
        return torch.frombuffer(bytearray(struct.pack("<QQ", self.seed, self.offset)), dtype=torch.uint8)

    def set_state(self, state, on=None):
        self.seed, self.offset = struct.unpack("<QQ", bytes(state.tolist()))

    def manual_seed(self, seed):
        self.seed, self.offset = seed % 2**64, 0

    def draw(self):
        self.offset += 4
        return _Generator().manual_seed(hash((self.seed, self.offset)) % 2**63)


caller, philox = Caller(), Philox()


@contextlib.contextmanager
def placing(place):
    outer = caller.place
    caller.place = place
    try:
        yield
    finally:
        caller.place = outer


def install():
    Launcher().__enter__()
    bootstrap = threading.Thread._bootstrap_inner

    def bootstrap_with_a_launcher(thread):
        with Launcher():
            bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_with_a_launcher


class Traits(NamedTuple):
    """What an operator's schema and tags say."""

    names: list
    written: set
    returned: list  # for each result: the argument that it is, or None if it is new
    is_composite: bool
    is_metadata: bool  # it touches no elements
    needs_only_shapes: bool
    waits: bool  # its result, or the result's shape, depends on the data
    is_random: bool
    must_run_now: bool


@functools.cache
def traits_of(op):
    schema, name, tags = op._schema, op._opname, set(op.tags)
    sets = {argument.name: argument.alias_info.before_set for argument in schema.arguments if argument.alias_info}
    returned = [
        next((name for name in sets if result.alias_info and sets[name] == result.alias_info.before_set), None)
        for result in schema.returns
    ]
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    names = [argument.name for argument in schema.arguments]
    waits = bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
    gives_tensors = all("Tensor" in str(result.type) for result in schema.returns)
    is_random = torch.Tag.nondeterministic_seeded in tags
    return Traits(
        names=names,
        written={
            argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write
        },
        returned=returned,
        is_composite=op.namespace == "aten" and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"),
        is_metadata=op.is_view
        or torch.Tag.inplace_view in tags
        or name == "_unsafe_view"
        or not (gives_tensors or waits),
        needs_only_shapes=name.endswith("_like") or name.startswith("new_"),
        waits=waits,
        is_random=is_random,
        must_run_now="sparse" in name or (is_random and "generator" not in names),
    )


class Launcher(TorchDispatchMode):
    """Sees every operator of the thread that enters it."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return op(*args, **kwargs)  # a DTensor works out a result's shape
        if any(cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented  # a DTensor, say, which comes back with its parts
        traits = traits_of(op)
        if traits.is_composite:
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if op.namespace in _MADE_OF_OTHERS:
            return self._run_step_by_step(op, args, kwargs)
        if traits.is_metadata and op.namespace != "c10d":
            return op(*args, **kwargs)
        if op is aten.record_stream.default:
            return None
        call = Call(op, traits, dict(zip(traits.names, args, strict=False)) | kwargs)
        return c10d.dispatch(call) if op.namespace == "c10d" else call.dispatch()

    def _run_step_by_step(self, op, args, kwargs):
        is_on_device = any(block_of(tensor) for tensor in tensors_in(args))
        with self, placing("device" if is_on_device else "host"):
            return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


class Call:
    """One call of an operator, with its arguments by name."""

    def __init__(self, op, traits, arguments):
        self.op, self.traits, self.arguments = op, traits, arguments
        self.on_device, self.on_host, self.unplaced = [], [], []  # tensors, and whether each is written
        for name, value in arguments.items():
            for tensor in tensors_in(value):
                storage = memory.storage_of(tensor)
                is_unplaced = getattr(storage, "is_unplaced", False)
                side = self.on_device if hasattr(storage, "block") else self.unplaced if is_unplaced else self.on_host
                side.append((tensor, name in traits.written))

    def run(self):
        return self.op(**self.arguments)

    def dispatch(self):
        wanted = self.arguments.get("device", CPU if caller.reads_directly and not self.on_device else None)
        if wanted is not None and wanted.type == "cuda":
            self.arguments["device"] = CPU
        is_for_device = wanted is not None and (wanted.type == "cuda" or (wanted == CPU and caller.place == "device"))
        if self.arguments.pop("pin_memory", False):
            return page_locked(self.run())
        if not (self.on_device or is_for_device):
            return self._run_on_host(wanted)
        if self.op is aten._to_copy.default and (wanted == HOST or not self.on_device):
            return self._move(to_host=wanted == HOST)
        if wanted is not None and wanted.type != "cuda" and wanted != CPU:
            return self.run()
        for tensor, _ in self.unplaced:
            memory.allocate(tensor)
        self.on_device += self.unplaced
        if self.on_host and self.op is aten.copy_.default:
            return copy_across(self.arguments["self"], self.arguments["src"], self.arguments.get("non_blocking"))
        self._require_one_device()
        return self._launch()

    def _run_on_host(self, wanted):
        for tensor, is_write in self.on_host:
            memory.check_host_access(tensor, is_write, str(self.op))
        result = self.run()
        is_known = wanted != CPU or caller.place == "host" if not self.unplaced else wanted == HOST
        if not (self.on_host or is_known):
            for tensor in tensors_in(result):
                memory.storage_of(tensor).is_unplaced = True
        return result

    def _move(self, to_host):
        """ATen/native/TensorConversions.cpp, `_to_copy`: a non-blocking one to the host makes a pinned result."""
        source, non_blocking = self.arguments["self"], self.arguments.get("non_blocking", False)
        if source.layout is not torch.strided:
            streams.current().synchronize("a copy of a sparse tensor")
            result = self.run()
            if not to_host:
                memory.allocate(result)
            return result
        options = {name: self.arguments.get(name) for name in ("dtype", "memory_format")}
        target = aten.empty_like.default(source, **options)
        if not to_host:
            memory.allocate(target)
        return copy_across(page_locked(target) if to_host and non_blocking else target, source, non_blocking)

    def _require_one_device(self):
        """ATen/TensorIterator.cpp, `compute_types`: only a scalar that is read may be on the CPU."""
        is_mixed = any(tensor.dim() or is_write for tensor, is_write in self.on_host)
        if is_mixed and self.op._opname not in _TAKES_HOST_TENSORS and not self.traits.needs_only_shapes:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {self.op} got cuda and cpu")

    def _launch(self):
        stream, traits = streams.current(), self.traits
        inputs = [] if traits.needs_only_shapes else self.on_device
        if traits.is_random and "generator" in traits.names:
            self.arguments["generator"] = self.arguments.get("generator") or philox.draw()
        memory.follow_futures([tensor for tensor, _ in inputs], stream)
        if stream.is_capturing():
            return self._capture(inputs)
        if self.op is aten._foreach_copy_.default and self.on_host:
            for target, source in zip(self.arguments["self"], self.arguments["src"], strict=True):
                copy_across(target, source, self.arguments.get("non_blocking"))
            return None
        waits = self._makes_the_host_wait()
        if inputs and (waits or self._must_run_now()):
            with streams.awaiting([stream] if waits else []):
                stream.catch_up()
        with device.lock:
            if not inputs or waits or self._must_run_now() or not (stream.jobs or device.dice.random() < _LATE_SHARE):
                result = self._run_now(stream, inputs)
            else:
                result, job = self._plan()
                stream.enqueue(job)
            self._note(stream, inputs, result)
        if waits:
            stream.synchronize(str(self.op))
        return result

    def _makes_the_host_wait(self):
        if self.op is aten.index.Tensor:
            return any(index is not None and index.dtype is torch.bool for index in self.arguments["indices"])
        return self.traits.waits or caller.reads_directly

    def _must_run_now(self):
        """Sparse results, and outputs that are to be resized, cannot be laid out in advance."""
        return self.traits.must_run_now or any(
            tensor.layout is not torch.strided or tensor._is_zerotensor() or (is_write and not tensor.numel())
            for tensor, is_write in self.on_device
        )

    def _run_now(self, stream, inputs):
        if self.traits.is_random and "generator" not in self.traits.names:
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(philox.draw().get_state())
                result = self.run()
        else:
            result = self.run()
        for tensor in tensors_in(result):
            memory.allocate(tensor)
        if "empty" in self.op._opname:
            for tensor in tensors_in(result):
                if tensor.layout is torch.strided and tensor.is_contiguous():
                    memory.spoil(tensor)
        elif stream.jobs:  # it read nothing, so only its place in the stream is left to take
            stream.enqueue(lambda: None)
        else:
            stream.count_as_run()
        return result

    def _plan(self):
        """The call's result, with garbage in its new tensors, and the job that computes it."""
        op, traits = self.op, self.traits
        arguments = {name: _map(_as_of_now, value) for name, value in self.arguments.items()}
        results = [None if name is None else self.arguments[name] for name in traits.returned]
        if None in traits.returned:
            layouts = _layouts_of_results(
                op, tuple((name, _map(_form, value)) for name, value in self.arguments.items())
            )
            results = [_map(_room_for, new) if old is None else old for old, new in zip(results, layouts, strict=True)]
        new = [index for index, name in enumerate(traits.returned) if name is None]
        targets = [Region.of(tensor) for index in new for tensor in tensors_in(results[index])]

        def job():
            made = op(**{name: _map(_revived, value) for name, value in arguments.items()})
            made = made if len(traits.returned) > 1 else [made]
            for target, tensor in zip(targets, tensors_in([made[index] for index in new]), strict=True):
                target.storage.copy_(tensor.untyped_storage())

        return (tuple(results) if len(results) > 1 else results[0] if results else None), job

    def _capture(self, inputs):
        result, job = self._plan()
        regions = [(Region.of(tensor), is_write) for tensor, is_write in inputs]
        device.capture.kernels.append((job, regions + [(Region.of(tensor), True) for tensor in tensors_in(result)]))
        return result

    def _note(self, stream, inputs, result):
        what = str(self.op)
        for tensor, is_write in inputs:
            if is_write:
                memory.allocate(tensor)  # a sparse one may have new parts
            memory.access(tensor, stream, is_write, what)
        if None in self.traits.returned and "empty" not in what:
            for tensor in tensors_in(result):
                memory.access(tensor, stream, True, what)


def copy_across(target, source, non_blocking):
    """ATen/native/cuda/Copy.cu, `copy_kernel_cuda`, and CUDA's runtime API, "API synchronization behavior".

    The host waits for a copy unless it is non-blocking, and for one into pageable memory even then. A non-blocking
    copy out of pageable memory reads it before it returns.
    """
    if (source.is_conj() or source.is_neg()) and not source.is_contiguous():
        raise RuntimeError("between devices, CUDA applies the sign of a strided conj or neg view twice")
    stream, to_host = streams.current(), block_of(target) is None
    host, remote = (target, source) if to_host else (source, target)
    memory.follow_futures([remote], stream)
    is_async = non_blocking and memory.is_pinned(host) and host.numel()
    with device.lock:
        region = Region.of(remote)
        if is_async:
            transfer = memory.Transfer(host, stream, to_host)
            values = transfer.values
        else:
            memory.check_host_access(host, to_host, "a copy")
            values = _as_of_now(host) if non_blocking and not to_host else Region.of(host)

        def job():
            near, far = _revived(values), region.tensor()
            near.copy_(far) if to_host else far.copy_(near)

        stream.enqueue(job)
        memory.access(remote, stream, not to_host, "a copy")
    if not is_async and host.numel() and (to_host or not non_blocking):
        stream.synchronize("a copy between the host and the device")
    return target


def page_locked(tensor):
    tensor.untyped_storage().is_page_locked = True
    return tensor


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    return [tensor for item in value for tensor in tensors_in(item)] if type(value) in (list, tuple) else []


def _map(change, value):
    return tuple([_map(change, item) for item in value]) if type(value) in (list, tuple) else change(value)


def _as_of_now(value):
    if not isinstance(value, Tensor):
        return value
    if block_of(value) is not None:
        return Region.of(value)
    with unseen():
        return value.clone()


def _revived(value):
    return value.tensor() if type(value) is Region else value


class Form(NamedTuple):
    """All that the layout of an operator's results can depend on, of one of its tensors."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple
    offset: int
    nbytes: int  # of its storage


class Constant(NamedTuple):
    """Any other argument. Its type is a part of it, since 1 == 1.0 == True."""

    kind: type
    value: object


def _form(value):
    if isinstance(value, Tensor):
        return Form(value.dtype, value.shape, value.stride(), 0, 0)
    return Constant(type(None), None) if isinstance(value, _Generator) else Constant(type(value), value)


@functools.lru_cache(maxsize=20_000)
def _layouts_of_results(op, arguments):
    """Found by a trial on the CPU, so that a late result has the very strides of one that came at once."""

    def trial(number):
        def stand_in(form):
            if type(form) is Constant:
                return form.value
            elements = 1 + sum(max(size - 1, 0) * step for size, step in zip(form.shape, form.strides, strict=True))
            return _empty(elements).fill_(number).to(form.dtype).as_strided(form.shape, form.strides)

        return op(**{name: _map(stand_in, value) for name, value in arguments})

    def layout(tensor):
        if tensor is None:
            return None
        return Form(
            tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()
        )

    with unseen(), torch.random.fork_rng(devices=[], enabled=traits_of(op).is_random):
        try:
            results = trial(0)
        except RuntimeError:  # such as a division by zero
            results = trial(1)
    return _map(layout, results if len(op._schema.returns) > 1 else [results])


def _room_for(form):
    if form is None:
        return None
    with unseen():
        memory.spoil(raw := _empty(form.nbytes, dtype=torch.uint8))
        tensor = _empty(0, dtype=form.dtype).set_(raw.untyped_storage(), form.offset, form.shape, form.strides)
    memory.allocate(tensor)
    return tensor
