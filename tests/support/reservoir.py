"""A running log. Every litre that is drawn must be bought, so buying less saves money only until the store is low."""

import numpy as np
import pandas as pd

import offline_rl as orl
from support.data import small_job

COLUMNS = {"obs": ["level", "price"], "action": "bought", "reward": "reward", "group": "site", "time": "at"}


def usual(level, price, rng):
    return 3 + 0.1 * (40 - level) + rng.normal(0, 0.8, len(level))


def frame(rule=usual, days=20, seed=0, peak=1.0):
    """Eight sites. In the second half of each day the price is `peak`, and else 1."""
    rng, level, rows = np.random.default_rng(seed), np.full(8, 40.0), []
    for hour in range(24 * days):
        price = np.full(8, peak if hour % 24 >= 12 else 1.0)
        bought = rule(level, price, rng).clip(0, 6)
        at = pd.Timestamp("2025-03-01") + pd.Timedelta(hours=hour)
        rows.append(
            np.rec.fromarrays(
                [range(8), np.full(8, at.to_datetime64()), level, price, bought, -bought * price],
                names="site,at,level,price,bought,reward",
            )
        )
        level = (level + bought - rng.normal(3, 0.2, 8)).clip(0)
    return pd.DataFrame(np.concatenate(rows))


def log(name="log", **settings):
    return orl.import_dataset(frame(**settings), name=name, columns=COLUMNS, episode_every="1d", action_space="box:0:6")


def run_of(rule, peak=1.0, **more):
    """A clone of a rule, which it has been shown at every level."""
    rng = np.random.default_rng(1)
    shown = frame(days=4, seed=1, peak=peak).assign(level=lambda rows: rng.uniform(0, 60, len(rows)))
    shown["bought"] = rule(shown.level, shown.price, rng).clip(0, 6)
    dataset = orl.import_dataset(shown, name="shown", columns=COLUMNS, episode_every="1d", action_space="box:0:6")
    job = small_job(dataset, {"name": "bc", "learning_rate": 0.03}, 300, {"batch_size": 128}, **more)
    return orl.train(job, progress=False)


def played(policy):
    return lambda level, price, rng: policy.act_batch(pd.DataFrame({"level": level, "price": price}))[0].ravel()
