"""Where work runs: threads, Dask, compiling, progress and scratch files."""
