"""The IPython extension: magics and widgets. Runs in the kernel."""
