"""One file per algorithm: its settings and its losses."""
