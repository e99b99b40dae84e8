"""What runs in the process that called `run_elastic`. Start reading at `entry`."""
