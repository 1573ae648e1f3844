"""The offline-rl command. Commands import inside their bodies, so that --help answers at once."""
