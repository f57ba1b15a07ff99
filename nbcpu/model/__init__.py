"""Plain records, and the file that holds them."""
