"""The panels under a cell: ipywidgets around the views' HTML. Runs in the kernel."""
