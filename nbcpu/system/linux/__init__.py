"""What Linux tells and allows: /proc, cgroups, ELF files and system calls."""
