"""Reads RLlib's recordings, without RLlib."""
