"""Runs work in other processes, on Ray."""
