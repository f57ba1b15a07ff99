"""Which settings to try, and which won. Pure: it sees the machine only through a Bench."""
