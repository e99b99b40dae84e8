"""Faulting pages in ahead of a copy."""

import torch

from dualplane.memory import pages


def test_faulting_pages_in_changes_nothing_that_was_written():
    tensors = [torch.empty(20 << 20, dtype=torch.uint8) for _ in range(3)]
    tensors[2].fill_(2)
    pages.prepare(tensors)
    tensors[0].fill_(0), tensors[1].fill_(1)
    assert [(int(tensor.min()), int(tensor.max())) for tensor in tensors] == [(0, 0), (1, 1), (2, 2)]
