"""Named arrays (npz, HDF5, dicts), which are read as the columns of a table."""
