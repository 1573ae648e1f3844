"""Pieces and the three pipelines that they form."""
