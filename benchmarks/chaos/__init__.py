"""Deal seeded faults to a training job, and check that it loses no work, however it is launched or ended.

    python -m benchmarks.chaos [--faults 300] [--seed 0] [--workers 1] [--plan]

It exits with 1 if any fault breaks a check. It runs in mount and IPC namespaces of its own, for which it needs root or
unprivileged user namespaces.
"""
