"""The public API, and what the magics and verbs call. Runs in the kernel, a user's script or the command."""
