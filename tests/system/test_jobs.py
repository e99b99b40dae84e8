"""Calls that run on a thread of their own."""

import gc
import threading
import weakref

import pytest

from dualplane.system.jobs import run_interruptibly, start_job


class _Connection:
    pass


def test_a_check_ends_the_wait_for_a_call_that_blocks():
    def give_up():
        raise TimeoutError

    released = threading.Event()
    with pytest.raises(TimeoutError):
        run_interruptibly(released.wait, give_up)
    released.set()


def test_a_failed_call_lets_go_of_what_it_held_without_the_collector():
    held = weakref.WeakSet()

    def fail():
        connection = _Connection()
        held.add(connection)
        raise OSError

    gc.disable()
    try:
        with pytest.raises(OSError):
            run_interruptibly(fail, lambda: None)
        assert not held
    finally:
        gc.enable()


def test_a_finished_job_no_longer_holds_its_work():
    connection = _Connection()
    held = weakref.ref(connection)
    job = start_job(connection.__hash__)
    del connection
    job.join()
    assert held() is None
