"""Copy what a cell reads: the kernel writes the copy, and each trial loads it."""
