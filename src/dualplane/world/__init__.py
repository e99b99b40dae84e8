"""Who is here: the launcher's environment, the store, process groups, hosts and liveness."""
