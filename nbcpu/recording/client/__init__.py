"""The recording as the kernel, or any process that profiles itself, sees it. Runs there."""
