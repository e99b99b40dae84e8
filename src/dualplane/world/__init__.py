"""Who is here: the launcher, the rendezvous, hosts, devices and torch's process groups."""
