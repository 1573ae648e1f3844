"""D4RL's datasets: fetching them by id, and writing their HDF5 layout. `arrays` reads the files."""
