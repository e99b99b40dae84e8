"""Calls on any value: split it with the codec, hand its bytes and tensors to the Communicator, and join the result."""
