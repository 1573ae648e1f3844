"""Spaces, episodes, and columnar blocks of episodes."""
