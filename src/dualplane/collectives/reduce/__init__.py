"""Reducing tensors and numbers: what each op computes, and how shares meet on the host and over NCCL."""
