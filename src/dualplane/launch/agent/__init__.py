"""The agent of a job that can resize: one for each host, in the process of `dualplane run --nnodes=MIN:MAX`.

agent.py       this host's part: when its scripts start, move to another round, and end
scripts.py     those scripts, and the connections to their supervisors
rendezvous.py  the roster's home in torchrun's store, and the heartbeats
roster.py      who is in the job, and the rules by which one round follows another
watchdog.py    a process that ends the scripts if the agent is killed
"""
