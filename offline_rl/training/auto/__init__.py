"""`algorithm: auto`: a field of candidates, narrowed in rounds to one policy."""
