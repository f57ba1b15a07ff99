"""What trials may write to, and the guard for systems that cannot hold one. Each module names its process."""
