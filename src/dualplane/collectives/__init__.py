"""The Communicator: calls on tensors and bytes. Knows nothing of the codec."""
