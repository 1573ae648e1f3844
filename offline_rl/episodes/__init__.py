"""Spaces and episodes, one at a time and in blocks."""
