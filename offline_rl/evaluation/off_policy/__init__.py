"""Estimates a policy's value from logged episodes, with no environment."""
