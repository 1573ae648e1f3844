"""Updates: the learner, its traced form, checkpoints, and the workers that run it."""
