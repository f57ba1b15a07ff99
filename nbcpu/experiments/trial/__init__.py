"""What runs inside the process of a trial. Nothing here imports NumPy or torch."""
