"""What must hold after any fault."""


def assert_profiles(kernel):
    """The next profile works: the value, no warning, the view and its still copy, and real samples."""
    run = kernel.run("%%cpuprofile -o next_one\n__import__('time').sleep(0.1)\n'next'")
    assert (run.results, run.stderr, len(run.displays)) == (["'next'"], "", 2)
    assert kernel.value("next_one.summary.samples") > 0
