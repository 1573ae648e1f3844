"""Judges a function of the user's own by logged episodes."""
