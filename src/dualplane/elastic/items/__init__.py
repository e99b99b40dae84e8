"""The program's objects in a State: how each gives its state, and takes it back in place.

`Inventory` wraps each object in the `Item` of its kind (kinds/), whose docstring lists the calls in their order.
At a commit, `Capture` reads each item, adds what its state dict leaves out (extras/), replaces the second mention of
an object by a Link (references/), takes DTensors' shards out (shards.py), and encodes the rest as records.
A later commit skips that for what has not changed: one item by its memo (memos.py), or all of them (renewal.py).
`elastic.restore` goes the other way: it decodes the records, resolves the Links, and has each item load its state.
"""
