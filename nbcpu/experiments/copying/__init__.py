"""Copy what a cell reads, and bring the copy to life in another process."""
