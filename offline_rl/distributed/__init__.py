"""Work in other processes: the Ray session, the task engines and the workers."""
