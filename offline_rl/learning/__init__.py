"""The optimisation step."""
