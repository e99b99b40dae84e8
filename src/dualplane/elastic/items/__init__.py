"""The user's objects: how each kind gives its state and takes it back."""
