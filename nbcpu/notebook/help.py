"""What `%%cpuprofile?`, `%threads?` and `%%cputune?` show."""

_CPUPROFILE = """\
Run code once, as usual, and show what every core and thread did, why, and which setting fixes it.

    %%cpuprofile [FLAGS]
    %cpuprofile [FLAGS] STATEMENT

-o NAME            Keep the profile in the variable NAME.
--quiet            Display nothing of nbcpu's.
--interval MS      The timeline's resolution; 10 by default.
--save FILE        Write FILE.nbcpu (the profile), FILE.html (a page) or FILE.json (a Perfetto trace).
--threads N        Threads per pool, for this code alone.
--affinity CPUS    The CPUs to run on, for this code alone: 0-3,8, all, physical or node:N.
--fresh            Run in a new process, on a copy of the inputs. Nothing but -o is assigned.
--wait POLICY      How idle pool threads wait: default, active or passive. Implies --fresh.
--env NAME=VALUE   Set a variable in the new process. Repeatable; implies --fresh.
--unset NAME       Remove one. Repeatable; implies --fresh.
--allow-writes     Let a run in a new process change files that already exist.

Example:

    %%cpuprofile -o profile --threads 2
    total = sum(range(10_000_000))

Afterwards `profile.summary`, `profile.findings` and `profile.to_dict()` hold the figures.
"""

_THREADS = """\
Show or set the kernel's thread pools and CPUs; or profile a cell, and lead with its threads.

    %threads [N] [FLAGS]     Pools, threads, CPUs and limits. N sets every pool that can be set.
    %%threads [N] [FLAGS]    Profile the cell. N and --affinity hold for this cell alone.

-o NAME            Keep the result in the variable NAME.
--quiet            Display nothing of nbcpu's.
--affinity CPUS    Move every thread to these CPUs: 0-3,8, all, physical or node:N.
--reset            Undo what %threads and Apply have set. Line form only.
--check            Test whether a heavy parallel product reaches every allowed core. Line form only.

Example:

    %threads 2 --affinity physical
    %threads --reset
"""

_CPUTUNE = """\
Search for the best thread settings for a cell, and prove them against the current ones.

    %%cputune [FLAGS]

Every trial runs in a new process, on a copy of the cell's inputs, so the kernel's variables stay as they are.
With none of the first four flags, threads, wait policy and affinity are searched. Interrupt keeps the results so far.

--threads N,N      Thread counts to try.
--wait W,W         Wait policies to try: default, active, passive.
--affinity CPUS    CPUs to try: 0-3,8, all, physical or node:N. Repeat the flag for each.
--param NAME=A,B   Values to try for a variable that the cell reads. Repeatable.
--jobs N           Run N copies at once, and judge their joint throughput.
--goal time|cpu    The fastest (default), or the least CPU time within 10% of the fastest.
--budget SECONDS   Stop searching then; 60 by default.
--env NAME=VALUE   Set a variable in the trials. Repeatable.
--unset NAME       Remove one. Repeatable.
--allow-writes     Let trials change files that already exist.
-o NAME            Keep the result in the variable NAME.
--quiet            Display nothing of nbcpu's.

Example:

    %%cputune -o tuning --threads 1,2 --param size=100_000,400_000
    total = sum(range(size))

Afterwards `tuning.best`, `tuning.improved` and `tuning.recipe` hold the answer.
"""

HELP = {"cpuprofile": _CPUPROFILE, "threads": _THREADS, "cputune": _CPUTUNE}
