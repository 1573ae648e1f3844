"""Records episodes from an environment."""
