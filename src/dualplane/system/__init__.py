"""What dualplane needs of Linux and Python: sockets, threads, clocks, and the lifetime of a launch."""
