"""What runs in the subreaper's children: fork servers, spares and workers. Start reading at `fork_server`."""
