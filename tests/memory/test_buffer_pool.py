"""Buffers that are used again."""

from dualplane.memory.buffer_pool import BufferPool


def test_buffers_are_lent_once_and_only_so_many_are_kept():
    pool = BufferPool(250)
    first, second, third = (pool.take(100) for _ in range(3))
    for buffer in (first, second, third):
        pool.give_back(buffer)
    assert [len(pool.take(nbytes)) for nbytes in (101, 49)] == [101, 49]
    assert pool.take(50) is third
    assert pool.take(100) is second
    assert all(pool.take(100) is not buffer for buffer in (first, second, third))
