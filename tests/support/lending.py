"""Single decisions with a known value. A bigger loan earns more above a score of 0, and only `large` ever defaults."""

import numpy as np
import pandas as pd

import offline_rl as orl
from support.data import small_job

LOANS = np.array(["none", "small", "large"])
WITHOUT_MODELS = {"max_seconds": 1e-3}
"""No model has time to be trusted, so the doubly robust estimator decides."""


def frame(rows=1500, seed=0, rule=None):
    rng = np.random.default_rng(seed)
    log = pd.DataFrame({"score": rng.uniform(-1, 1, rows), "region": rng.choice(["north", "south"], rows)})
    log["loan"] = rng.choice(LOANS, rows) if rule is None else [rule(row) for row in log.to_dict("records")]
    size = log.loan.map({"none": 0, "small": 1, "large": 2})
    defaults = (size == 2) * (rng.random(rows) < 0.3) * 1.0
    return log.assign(reward=size * log.score + rng.normal(0, 0.3, rows), defaults=defaults, action_prob=1 / 3)


def imported(log, name="log", obs="score,region", **options):
    return orl.import_dataset(log, name=name, columns={"obs": obs, "action": "loan", "outcome": "defaults"}, **options)


def run_of(rule, name="shown", seed=1, obs="score,region", **more):
    """A clone of a rule."""
    shown = imported(frame(200, seed, rule), name, obs)
    return orl.train(small_job(shown, {"name": "bc", "learning_rate": 0.05}, 60, **more), progress=False)


def bold(row):
    """Earns 0.5, with 0.15 defaults. The log earns 0, with 0.1."""
    return "large" if row["score"] > 0 else "none"


def careful(row):
    """Earns 0.25, with no defaults."""
    return "small" if row["score"] > 0 else "none"


def nearly_bold(row):
    """Earns 0.455."""
    return "large" if row["score"] > 0.3 else "none"


def never(row):
    return "none"
