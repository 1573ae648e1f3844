"""The optimisation step, and its checkpoints."""
