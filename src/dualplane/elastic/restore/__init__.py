"""Restoring a State. `recovery` runs the steps, each of which has a file.

`election` finds the newest whole commit, `transfer` brings it to every rank, `selection` picks each rank's records,
`decoding` turns them into states, with `linking` for references and `resharding` for DTensors, and `loading` puts
those into the items. `reading` is `load_checkpoint`, which needs no job.
"""
