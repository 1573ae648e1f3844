"""A job's settings and the folder that a run writes."""
