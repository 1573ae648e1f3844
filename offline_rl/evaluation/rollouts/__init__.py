"""Runs policies in environments."""
