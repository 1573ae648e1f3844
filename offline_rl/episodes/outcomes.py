"""Outcomes: per-step measures beside the reward, such as comfort violations.

An outcome is an extra column that is known by its name, so whatever keeps a dataset's columns keeps its outcomes.
"""

OUTCOME_PREFIX = "extra.outcome:"
