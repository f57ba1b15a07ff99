"""Topology, limits, affinity and processes, as the operating system reports them."""
