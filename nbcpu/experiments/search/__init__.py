"""Find the best settings, and prove them. Runs in the kernel; only `bench.py` and `tuner.py` start real trials."""
