"""Long work: stored, and done in processes of its own."""
