"""Background jobs: stored in the database, and each run in a worker process."""
