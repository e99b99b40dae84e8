"""The kinds of item that a State holds: how each gives its state, checks a saved one, and takes it."""
