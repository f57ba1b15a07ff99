"""One file for each runtime. Runs in any process, so a file must not import the library that it describes."""
