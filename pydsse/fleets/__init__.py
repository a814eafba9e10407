"""Many feeders at once, on dask.distributed."""
