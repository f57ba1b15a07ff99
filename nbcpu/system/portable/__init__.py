"""Any system, through psutil and the standard library: all that macOS and Windows have."""
