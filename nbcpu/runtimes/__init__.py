"""Find, describe and set thread pools."""
