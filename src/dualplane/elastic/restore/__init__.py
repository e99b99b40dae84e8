"""Restoring a State. `recovery` runs the steps, each of which has a file.

`election` finds the newest whole commit, `transfer` brings it to every rank, `selection` picks each rank's records,
and `loading` puts them into the items, with `linking` for references. `reading` is `load_checkpoint`,
and `weights` finds one module's tensors for `dualplane export`.
"""
