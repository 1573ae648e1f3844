"""The run folder: reading, writing, locking and resuming."""
