"""The sampler and its sources."""
