"""The live views. Only this package imports ipywidgets."""
