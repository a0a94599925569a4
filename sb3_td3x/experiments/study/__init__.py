"""Studies: ``plan`` reads the file, ``trial`` does one run, ``run`` spreads them over Dask, ``report`` writes up."""
