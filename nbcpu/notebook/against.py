"""`--against`: shows what changed since an earlier profile. Runs in the kernel."""

from __future__ import annotations

import os

from IPython.display import publish_display_data

from nbcpu.api.comparing import compare_named, profile_from
from nbcpu.api.profiling import Profile
from nbcpu.model.errors import BadValueError, NbcpuError
from nbcpu.notebook.call import Call
from nbcpu.notebook.cell import UserCell


def earlier_profile(call: Call, cell: UserCell) -> Profile | None:
    """Call it before the code runs, since `-o` and `--save` may replace what it names."""
    if "--against" not in call.flags:
        return None
    name = call.flags.get("--against")
    if name.isidentifier() and name not in cell.namespace and not os.path.exists(name):
        raise BadValueError(f"--against: there is no variable or file {name!r}; keep a profile first, with -o {name}")
    try:
        return profile_from(cell.namespace.get(name, name), name)
    except NbcpuError as error:
        raise BadValueError(f"--against: {error}") from None


def show_comparison(call: Call, earlier: Profile, profile: Profile) -> None:
    from nbcpu.notebook.showing import print_text, view_mode

    comparison = compare_named(earlier, profile, (call.flags.get("--against"), "this run"))
    if view_mode(call) == "terminal":
        print_text(comparison._record)
        print()
    else:
        publish_display_data(comparison._repr_mimebundle_())
