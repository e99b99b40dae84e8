"""The kernels of SyncBatchNorm, which torch has for GPUs only. ATen/native/cuda/Normalization.cuh has what they do."""

import torch


def install():
    for kernel in (stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt):
        setattr(torch, f"batch_norm_{kernel.__name__}", kernel)


def stats(x, eps):
    variance, mean = torch.var_mean(x, _all_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


def gather_stats_with_counts(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    count = counts.sum()
    weights = (counts / count)[:, None]
    mean = (means * weights).sum(0)
    variance = ((invstds**-2 - eps + (means - mean) ** 2) * weights).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * count / (count - 1), momentum)
    return mean, (variance + eps).rsqrt()


def elemt(x, weight, bias, mean, invstd, eps):
    y = (x - _spread(mean, x)) * _spread(invstd if weight is None else invstd * weight, x)
    return y if bias is None else y + _spread(bias, x)


def backward_reduce(grad, x, mean, invstd, weight, *wanted):
    total = grad.sum(_all_but_channels(x))
    moment = (grad * (x - _spread(mean, x))).sum(_all_but_channels(x))
    return total, moment, moment * invstd, total.clone()


def backward_elemt(grad, x, mean, invstd, weight, total, moment, counts):
    count = counts.sum()
    centred = grad - _spread(total / count, x) - (x - _spread(mean, x)) * _spread(invstd**2 * moment / count, x)
    return centred * _spread(invstd if weight is None else invstd * weight, x)


def _all_but_channels(x):
    return [0, *range(2, x.dim())]


def _spread(by_channel, x):
    return by_channel.view(-1, *[1] * (x.dim() - 2))
