"""send and recv between two ranks, and the detection of those that would wait for ever."""
