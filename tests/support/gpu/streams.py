"""Streams and events, and the thread that plays the GPU.

"Operations within the same stream are serialized in the order they are created, but operations from different streams
can execute concurrently in any relative order, unless explicit synchronization functions are used" is the rule, from
torch's docs/source/notes/cuda.rst, "CUDA streams".

Each job on a stream has a number, its tick. A vector clock for each stream says which ticks of the others its next job
follows, and `known` which ones the host has seen finish. Races are judged by those alone, so a missing wait is found
whichever order the jobs happen to run in.
"""

import collections
import contextlib
import os
import random
import threading
import time
import weakref

import torch

from dualplane.errors import DualplaneError
from tests.support import gpu
from tests.support.gpu import faults


class ThisThread(threading.local):
    """What CUDA keeps for each host thread."""

    stream = None
    may_wait = True
    ignores_captures = False


class Device:
    """This process's GPU. `lock` guards every stream and block of memory, and is held while a job runs."""

    def __init__(self):
        self.index = 0
        self.error = None  # a kernel that fails ruins the CUDA context
        self.capture = None  # the graph that is being captured
        self.before_ordering = []  # called just before a stream or the host is ordered after something
        self.after_waiting = []  # called once the host knows of more finished work
        self.forget_work()

    def forget_work(self):
        """A forked child has no thread, and nothing pending."""
        self.lock = threading.RLock()
        self.busy = {}  # the streams that have jobs, in a fixed order
        self._news, self._edition = threading.Condition(), 0
        self._thread = self._dice = None

    @property
    def dice(self):
        self._dice = self._dice or random.Random(f"{gpu.seed()}/{os.environ.get('RANK')}")
        return self._dice

    def stir(self):
        """Say that a job may have become ready."""
        with self._news:
            self._edition += 1
            self._news.notify_all()
        if self._thread is None:
            self._thread = threading.Thread(target=self._play, name="simulated-gpu", daemon=True)
            self._thread.start()

    def run_until(self, is_over):
        """Run jobs on this thread. The host learns nothing from it.

        A real wait is inside CUDA, so an error that another thread raises in this one comes only at its end.
        """
        held = None
        while not is_over():
            try:
                edition = self._edition
                if not self._step() and not is_over():
                    self._await_news(edition, 0.01)
            except DualplaneError as error:
                held = error
        if held is not None:
            raise held

    def _play(self):
        while True:
            time.sleep(self.dice.random() / 500)
            edition = self._edition
            if not all(self._step() for _ in range(self.dice.randint(1, 200))):
                self._await_news(edition, 0.01 if self.busy else None)

    def _await_news(self, edition, seconds):
        with self._news:
            self._news.wait_for(lambda: self._edition != edition, seconds)

    def _step(self):
        with self.lock:
            ready = [stream for stream in self.busy if stream.jobs[0][1]()]
            if ready:
                self.dice.choice(ready).run_next()
            return bool(ready)

    def make_unsafe_call(self, call):
        """CUDA's runtime API, cudaThreadExchangeStreamCaptureMode: while one thread captures in the global mode, as
        `torch.cuda.graph` does, "potentially unsafe" calls fail on every thread that has not left that mode."""
        if self.capture is not None and (
            self.capture.thread is threading.current_thread() or not mine.ignores_captures
        ):
            faults.report(f"{call} was called during the capture of a CUDA graph")
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if self.error is not None:
            raise RuntimeError(f"CUDA error: {self.error}")


device, mine = Device(), ThisThread()
every_stream = weakref.WeakSet()
os.register_at_fork(after_in_child=device.forget_work)


@contextlib.contextmanager
def unseen():
    """Run operators as they are: on the CPU, at once, and with no effect on autograd."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        yield


def _at_once():
    return True


class Stream:
    """A queue of jobs. Like torch's own, it is never ordered with the default stream unless it is told to."""

    stream_id = device_index = device_type = 0  # which FSDP2 passes to an operator that does nothing on CUDA

    def __init__(self, on=None, priority=0, **options):
        self.device = torch.device("cuda", device.index)
        self.jobs = collections.deque()  # each is what to run, and whether it can start
        self.clock = {self: 0}
        self.finished = self.known = 0
        self.is_awaited = False  # by the main thread
        every_stream.add(self)

    @property
    def tick(self):
        return self.clock[self]

    def follows(self, other, tick):
        return self.clock.get(other, 0) >= tick or other.known >= tick

    def enqueue(self, run, is_ready=_at_once):
        with device.lock:
            self.clock[self] += 1
            self.jobs.append((run, is_ready))
            device.busy[self] = None
        device.stir()

    def count_as_run(self):
        """Take a tick for a job that the caller runs itself, on a stream that has none."""
        self.clock[self] += 1
        self.finished += 1

    def run_next(self):
        """The job stays queued while it runs: other threads take an empty queue, with no lock, for a finished one."""
        run, _ = self.jobs[0]
        try:
            with unseen():
                run()
        except Exception as error:
            device.error = device.error or error
        self.finished += 1
        self.jobs.popleft()
        if not self.jobs:
            del device.busy[self]

    def catch_up(self):
        """Let every job run, with the host none the wiser."""
        device.run_until(lambda: not self.jobs)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        with device.lock:
            for check in device.before_ordering:
                check()
            stream, tick = event.stream, event.tick
            if stream is not None and stream is not self and stream.finished < tick:
                self.enqueue(_at_once, lambda: stream.finished >= tick)
            for other, other_tick in event.clock.items():
                self.clock[other] = max(self.clock.get(other, 0), other_tick)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def query(self):
        return self.record_event().query()

    def is_capturing(self):
        return device.capture is not None and device.capture.stream is self

    def synchronize(self, call="a stream's synchronize()"):
        end = self.record_event()
        with awaiting(list(end.clock)):
            end.synchronize(call)


class Event:
    """A place in a stream."""

    device = property(lambda self: self.stream and self.stream.device)

    def __init__(self, **options):
        self.stream, self.tick, self.clock = None, 0, {}

    def record(self, stream=None):
        with device.lock:
            self.stream = stream or current()
            self.tick = self.stream.tick
            self.clock = {other: tick for other, tick in self.stream.clock.items() if tick > other.known}

    def wait(self, stream=None):
        (stream or current()).wait_event(self)

    def has_happened(self):
        return self.stream is None or self.stream.finished >= self.tick

    def query(self):
        device.make_unsafe_call("an event's query()")
        if has_happened := self.has_happened():
            self._tell_host()
        return has_happened

    def synchronize(self, call="an event's synchronize()"):
        """torch's c10/cuda/CUDAFunctions.h, `warn_or_error_on_sync`, but for every kind of wait, and on one thread."""
        device.make_unsafe_call(call)
        if not mine.may_wait:
            faults.report(f"the host waits for the GPU in {call}, where it was promised not to")
        device.run_until(self.has_happened)
        self._tell_host()
        device.make_unsafe_call(call)

    def _tell_host(self):
        with device.lock:
            for check in device.before_ordering:
                check()
            for stream, tick in self.clock.items():
                stream.known = max(stream.known, tick)
            for land in device.after_waiting:
                land()


@contextlib.contextmanager
def awaiting(streams):
    """A kernel that only passes time is cut short once the main thread has nothing to do but wait for its stream."""
    streams = streams if threading.current_thread() is threading.main_thread() else []
    for stream in streams:
        stream.is_awaited = True
    try:
        yield
    finally:
        for stream in streams:
            stream.is_awaited = False


DEFAULT = Stream()


def current(on=None):
    return mine.stream or DEFAULT


@contextlib.contextmanager
def making_current(stream):
    outer = mine.stream
    mine.stream = stream or outer
    try:
        yield
    finally:
        mine.stream = outer
