"""Mirrors: copies of a commit's shards in another host's memory, so that the commit outlives any one host.

The whole part, with its per-rank values, needs none: every host has it.
"""
