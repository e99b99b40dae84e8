"""Keeping identities: a commit saves a shared object once, and a restore writes into the objects that are there."""
