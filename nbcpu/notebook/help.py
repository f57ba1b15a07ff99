"""What `%%cpuprofile?`, `%threads?` and `%%cputune?` show. Runs in the kernel."""

from nbcpu.model.flags import flags_of

_PAGES = {
    "cpuprofile": """\
Run code once, as usual, and show what every core and thread did, why, and which setting fixes it.

    %%cpuprofile [FLAGS]
    %cpuprofile [FLAGS] STATEMENT

{flags}

Example:

    %%cpuprofile -o profile --threads 2
    total = sum(range(10_000_000))

Afterwards `profile.summary`, `profile.findings` and `profile.to_dict()` hold the figures.
A run in a new process assigns nothing but -o.
""",
    "threads": """\
Show or set the kernel's thread pools and CPUs; or profile a cell, and lead with its threads.

    %threads [N] [FLAGS]     Pools, threads, CPUs and limits. N and --affinity hold until --reset.
    %%threads [N] [FLAGS]    Profile the cell. N and --affinity hold for this cell alone.

N is the size for every pool that can be set.

{flags}

Example:

    %threads 2 --affinity physical
    %threads --reset
""",
    "cputune": """\
Search for the best thread settings for a cell, and prove them against the current ones.

    %%cputune [FLAGS]

The cell runs many times, each in a new process on a copy of its inputs, so the kernel's variables stay as they are.
With none of --threads, --wait, --affinity and --param, it searches the first three. Interrupt keeps the results so far.

{flags}

Example:

    %%cputune -o tuning --threads 1,2 --param size=100_000,400_000
    total = sum(range(size))

Afterwards `tuning.best`, `tuning.improved` and `tuning.recipe` hold the answer.
""",
}


def help_page(name: str) -> str:
    """One page covers a magic's line and cell forms."""
    of_cell = flags_of(f"%%{name}")
    flags = (of_cell | flags_of(f"%{name}")).values()
    width = max(len(flag.usage) for flag in flags)
    rows = [f"{flag.usage:{width}}  {flag.help}{'' if flag.name in of_cell else ' Line form only.'}" for flag in flags]
    return _PAGES[name].format(flags="\n".join(rows))
