"""What the fork server imports, so that a bare process starts in a fraction of a second."""

import torch

import dualplane as dp
from benchmarks.chaos import launchers

WARM = (launchers, dp.CommContext, dp.DDP, dp.ElasticLoader, dp.State, dp.Checkpoints)
torch.optim.Adam([torch.zeros(1)])  # The first optimizer makes torch import its compiler, for seconds.
