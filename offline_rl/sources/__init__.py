"""Readers and writers of external data formats."""
