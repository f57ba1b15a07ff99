"""What runs in a trial server and in its trials. Nothing here imports NumPy or torch."""
