"""The backend's GPU tensors, which take NCCL with no wait on the host. Their calls are checked behind the launch.

route.py     whether NCCL takes a group's tensors, and its communicators
launches.py  a collective as NCCL's calls, with what NCCL lacks or gets wrong made right
checks.py    comparing the ranks' collectives after they have been launched
messages.py  send and recv
alarm.py     keeping the program from going on with what an abort leaves
"""
