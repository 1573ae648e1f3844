"""Small simulators that write logs in real units, and can give the true value of any policy.

A policy is a function from a DataFrame of observations to one action per row. The tasks' policies also take an `rng`.
"""

import numpy as np
import pandas as pd

EVALUATION_SEED = 2**31


def clock(step, per_day):
    angle = 2 * np.pi * step / per_day
    return {"hour": step % per_day * 24 / per_day, "day_sin": np.sin(angle), "day_cos": np.cos(angle)}


def bump(hour, peak, width):
    return np.exp(-((((hour - peak + 12) % 24 - 12) / width) ** 2))


class Task:
    """Subclasses define `reset`, `step` and `logging_policy`. `step` updates the state and returns the rewards.

    It may set `terminated` in the state, and `mean_reward`, which has the reward's mean with less noise. Its random
    draws never depend on the actions, so policies are compared on common random numbers. `log_shape` and
    `evaluation_shape` are (parallel copies, steps).
    """

    signal = "reward"  # or "cost", which the log holds with the opposite sign
    continuous = False
    reference_policy = None  # stays None where no policy beats the log
    period = None  # the time between rows of a running log
    burn_in = 0

    def rollout(self, policy, count, steps, seed):
        rng = np.random.default_rng(seed)
        state = self.reset(count, rng)
        active = np.ones(count, bool)
        rows = []
        for step in range(steps):
            obs = {name: state[name] for name in self.observed}
            action = np.asarray(policy(pd.DataFrame(obs))).reshape(count)
            reward = self.step(state, action, step, rng)
            ended = state.get("terminated", False)
            outcome = {"reward": reward, "mean_reward": state.get("mean_reward", reward), "terminated": ended}
            row = {"id": np.arange(count), "step": step, **obs, self.action: action, **outcome}
            rows.append({name: np.broadcast_to(column, count)[active] for name, column in row.items()})
            active = active & np.logical_not(ended)
        return pd.DataFrame({name: np.concatenate([row[name] for row in rows]) for name in rows[0]})

    def behaviour(self, seed=EVALUATION_SEED):
        """The logging policy, with a random stream apart from the simulator's."""
        rng = np.random.default_rng([seed, 1])
        return lambda obs: self.logging_policy(obs, rng)

    def log(self, seed):
        log = self.rollout(self.behaviour(seed), *self.log_shape, seed).drop(columns="mean_reward")
        if self.signal == "cost":
            log["cost"] = -log.pop("reward")
        if self.period:
            log["time"] = pd.Timestamp("2025-03-03") + log.pop("step") * pd.Timedelta(self.period)
            return log.drop(columns="terminated")
        return log.assign(truncated=(log.step == self.log_shape[1] - 1) & ~log.terminated)

    def import_options(self):
        columns = {"obs": ",".join(self.observed), "action": self.action, self.signal: self.signal}
        if self.period:
            return {"columns": columns | {"group": "id", "time": "time"}, "episode_every": self.episode_every}
        return {"columns": columns | {"episode": "id"}}

    def values(self, policy):
        """Independent samples of the true value: episode returns, or each plant's reward per step after burn-in."""
        rows = self.rollout(policy, *self.evaluation_shape, EVALUATION_SEED)
        rewards = rows[rows.step >= self.burn_in].groupby("id").mean_reward
        return (rewards.mean() if self.period else rewards.sum()).to_numpy()


class Battery(Task):
    """A 600 kWh battery beside solar panels; costs in euros. The log stores surplus power, and ignores the price."""

    observed = ("stored_kwh", "load_kw", "solar_kw", "eur_per_mwh", "day_sin", "day_cos", "site")
    action = "charge_kw"
    signal = "cost"
    continuous = True
    period = "30min"
    episode_every = "1d"
    burn_in = 96
    log_shape = (12, 70 * 48)
    evaluation_shape = (150, 8 * 48)

    def reset(self, count, rng):
        state = {"stored_kwh": rng.uniform(100, 400, count), "site": np.resize(["depot", "dairy", "school"], count)}
        state["cloud"], state["market"] = rng.normal(size=(2, count))
        return state | self.conditions(state, 0, rng)

    def conditions(self, state, step, rng):
        now = clock(step, 48)
        count = len(state["site"])
        cloud, market = (0.96 * state[name] + 0.28 * rng.normal(size=count) for name in ("cloud", "market"))
        base = np.select([state["site"] == "depot", state["site"] == "dairy"], [150, 210], 110)
        return now | {
            "cloud": cloud,
            "market": market,
            "load_kw": base * (1 + 0.4 * bump(now["hour"], 14, 5)) + rng.normal(0, 12, count),
            "solar_kw": 420 * bump(now["hour"], 12.5, 3) / (1 + np.exp(cloud - 0.5)),
            "eur_per_mwh": (130 + 240 * bump(now["hour"], 19, 2.5) - 70 * bump(now["hour"], 3, 3)) * 1.15**market,
        }

    def step(self, state, charge_kw, step, rng):
        stored = state["stored_kwh"]
        flow = np.clip(np.clip(charge_kw, -200, 200) / 2, -stored, 600 - stored)
        grid = (state["load_kw"] - state["solar_kw"]) / 2 + flow + 0.06 * abs(flow)
        bill = np.where(grid > 0, grid, 0.3 * grid) * state["eur_per_mwh"] / 1000
        state.update(self.conditions(state, step + 1, rng), stored_kwh=stored + flow)
        return -(bill + 0.01 * abs(flow))

    def logging_policy(self, obs, rng):
        target_kw = 0.4 * (obs.solar_kw - obs.load_kw + 100) + 0.2 * (300 - obs.stored_kwh)
        return np.clip(target_kw + rng.normal(0, 45, len(obs)), -200, 200)

    def reference_policy(self, obs):
        surplus = obs.solar_kw - obs.load_kw
        target_kw = np.select([obs.eur_per_mwh > 210, obs.eur_per_mwh < 100], [surplus, 50], np.maximum(surplus, 0))
        return np.clip(target_kw, -130, 130)


class Silo(Task):
    """A mill buys grain at $240 a tonne, or at $700 when the silo is empty. Ordering less only postpones the bill."""

    observed = ("stock_t", "conveyor_t", "humidity", "bearing_c", "vibration")
    action = "order_t"
    signal = "cost"
    continuous = True
    period = "2h"
    episode_every = "4d"
    burn_in = 1000  # long enough for a 2% shortfall to empty the silo
    log_shape = (8, 200 * 12)
    evaluation_shape = (40, 1300)

    def reset(self, count, rng):
        return {"stock_t": rng.normal(450, 25, count), "conveyor_t": np.full(count, 30.0)} | self.sensors(count, rng)

    def sensors(self, count, rng):
        readings = rng.normal([62, 48, 2.5], [7, 3, 0.4], (count, 3))
        return dict(zip(self.observed[2:], readings.T, strict=True))

    def step(self, state, order_t, step, rng):
        order = np.clip(order_t, 0, 60)
        milled = rng.normal(30, 3, len(order_t))
        stock = state["stock_t"] + state["conveyor_t"] - milled
        short, spilled = np.maximum(-stock, 0), np.maximum(stock - 900, 0)
        state.update(self.sensors(len(order), rng), stock_t=np.clip(stock, 0, 900))
        state["conveyor_t"] = 0.65 * state["conveyor_t"] + 0.35 * order
        # Charging for grain as it is used has the same long-run mean, and a slow drain cannot pass for a saving.
        state["mean_reward"] = -(240 * (milled - short + spilled) + 700 * short)
        return -(240 * order + 700 * short)

    def logging_policy(self, obs, rng):
        return np.clip(30 + 0.04 * (450 - obs.stock_t.to_numpy()) + rng.normal(0, 7, len(obs)), 0, 60)


class BuildQueue(Task):
    """How many build runners to rent; costs in cents. The log's autoscaler reacts to the queue, too late."""

    observed = ("queued", "arrived", "day_sin", "day_cos")
    action = "runners"
    signal = "cost"
    choices = np.array([4, 8, 12, 16, 24])
    period = "20min"
    episode_every = "12h"
    burn_in = 72
    log_shape = (6, 50 * 72)
    evaluation_shape = (150, 4 * 72)

    def reset(self, count, rng):
        return {"queued": np.zeros(count), "arrived": np.full(count, 6.0), "demand": np.zeros(count)} | clock(0, 72)

    def step(self, state, runners, step, rng):
        demand = 0.9 * state["demand"] + rng.normal(0, 0.09, len(runners))
        arrived = rng.poisson((6 + 28 * bump(state["hour"], 14, 4.5)) * np.exp(demand)).astype(float)
        queued = np.clip(state["queued"] + arrived - 2 * runners, 0, 300)
        state.update(clock(step + 1, 72), demand=demand, arrived=arrived, queued=queued)
        return -(14.0 * runners + 9 * queued)

    def logging_policy(self, obs, rng):
        level = np.digitize(obs.queued, [4, 15, 30, 50]) + rng.choice([-1, 0, 1, 2], len(obs), p=[0.1, 0.6, 0.2, 0.1])
        return self.choices[np.clip(level, 0, 4)]

    def reference_policy(self, obs):
        return self.choices[np.digitize(obs.queued + obs.arrived, [10, 17, 25, 35])]


class Audits(Task):
    """How to check an insurance claim; pounds recovered, less the fee. About 1% of the rows recover anything."""

    observed = ("claim_gbp", "risk_score", "tenure_years", "line")
    action = "check"
    choices = np.array(["desk", "garage", "medical", "pay", "visit"])
    log_shape = (70_000, 1)
    evaluation_shape = (30_000, 1)
    fees = np.array([8, 45, 60, 0, 90])
    lines = np.array(["home", "injury", "motor"])
    detection = np.array([[0.2, 0.05, 0.05, 0, 0.9], [0.15, 0.05, 0.85, 0, 0.3], [0.2, 0.8, 0.1, 0, 0.4]])

    def reset(self, count, rng):
        state = {"claim_gbp": rng.lognormal(8.3, 0.6, count).round(2), "risk_score": 1000 * rng.beta(2, 4, count)}
        return state | {"tenure_years": rng.gamma(2, 3, count), "line": rng.choice(self.lines, count)}

    def recovery_chances(self, obs):
        fraud = 0.4 * (obs["risk_score"] / 1000) ** 2 * np.exp(-obs["tenure_years"] / 20)
        return np.asarray(fraud)[:, None] * self.detection[self.lines.searchsorted(np.asarray(obs["line"], str))]

    def step(self, state, check, step, rng):
        index = self.choices.searchsorted(check.astype(str))
        chance = self.recovery_chances(state)[np.arange(len(index)), index]
        state.update(terminated=True, mean_reward=chance * state["claim_gbp"] - self.fees[index])
        return np.where(rng.random(len(index)) < chance, state["claim_gbp"], 0) - self.fees[index]

    def propensities(self, obs):
        flagged = obs.risk_score.to_numpy()[:, None] > 450
        return np.where(flagged, [0.3, 0.15, 0.15, 0.1, 0.3], [0.25, 0.08, 0.08, 0.5, 0.09])

    def logging_policy(self, obs, rng):
        return self.choices[rng.multinomial(1, self.propensities(obs)).argmax(1)]

    def reference_policy(self, obs):
        return self.choices[(self.recovery_chances(obs) * obs.claim_gbp.to_numpy()[:, None] - self.fees).argmax(1)]

    def log(self, seed):
        log = super().log(seed)
        taken = self.choices.searchsorted(log.check.to_numpy(str))
        return log.assign(action_prob=self.propensities(log)[log.index, taken])


class Couriers(Task):
    """Hours to deliver a parcel. The couriers are alike, but one gets the long trips and so looks slow."""

    observed = ("distance_km", *(f"feature_{index}" for index in range(16)))
    action = "courier"
    signal = "cost"
    choices = np.array(["arrow", "kestrel", "swift"])
    log_shape = (9000, 1)
    evaluation_shape = (5000, 1)

    def reset(self, count, rng):
        noise = {name: rng.normal(0, 10.0 ** (index % 4), count) for index, name in enumerate(self.observed[1:])}
        return noise | {"distance_km": rng.gamma(3, 60, count)}

    def step(self, state, courier, step, rng):
        hours = 20 + state["distance_km"] / 25
        state.update(terminated=True, mean_reward=-hours)
        return -hours * rng.gamma(6, 1 / 6, len(courier))

    def logging_policy(self, obs, rng):
        long_haul = (obs.distance_km > 200) & (rng.random(len(obs)) < 0.6)
        return np.where(long_haul, "kestrel", rng.choice(self.choices, len(obs)))


class Fermenter(Task):
    """A batch of up to 14 days. The only reward is the kilograms harvested, and a batch that sours yields none."""

    observed = ("day", "cells_g_l", "sugar_g_l", "ph", "product_kg")
    action = "operation"
    choices = np.array(["buffer", "feed", "harvest", "wait"])
    log_shape = (2500, 14)
    evaluation_shape = (4000, 14)

    def reset(self, count, rng):
        state = {"cells_g_l": rng.uniform(2, 6, count), "sugar_g_l": rng.uniform(15, 35, count)}
        return state | {"day": 0.0, "ph": rng.normal(6.8, 0.15, count), "product_kg": np.zeros(count)}

    def step(self, state, operation, step, rng):
        count = len(operation)
        harvested = state["product_kg"]
        sugar = state["sugar_g_l"] + np.where(operation == "feed", 30, 0)
        eaten = np.minimum(sugar, state["cells_g_l"] * rng.uniform(0.8, 1.4, count))
        ph = np.where(operation == "buffer", 6.9, state["ph"]) - 0.025 * eaten + rng.normal(0, 0.06, count)
        soured = rng.random(count) < 1 / (1 + np.exp(6 * (ph - 5.5)))
        state.update(day=step + 1.0, sugar_g_l=sugar - eaten, ph=ph, product_kg=harvested + 3 * eaten)
        state["cells_g_l"] = np.minimum(state["cells_g_l"] + 0.25 * eaten, 16)
        state["terminated"] = (operation == "harvest") | soured | (step == 13)
        return np.select([operation == "harvest", soured, step == 13], [harvested, 0, state["product_kg"]], 0)

    def logging_policy(self, obs, rng):
        habit = np.select([obs.day >= 11, obs.ph < 5.9, obs.sugar_g_l < 5], ["harvest", "buffer", "feed"], "wait")
        other = rng.choice(self.choices, len(obs), p=[0.3, 0.3, 0.05, 0.35])
        return np.where(rng.random(len(obs)) < 0.45, other, habit)

    def reference_policy(self, obs):
        return np.where((obs.ph > 6.35) & (obs.sugar_g_l < 2 * obs.cells_g_l), "feed", "buffer")


class PaperDryer(Task):
    """Steam for a reel of paper, in kg/h. Each step earns about $8,000, and the control moves under 1% of that."""

    observed = ("moisture_pct", "speed_m_min", "grammage")
    action = "steam_kg_h"
    continuous = True
    log_shape = (450, 40)
    evaluation_shape = (1000, 40)

    def reset(self, count, rng):
        state = {"moisture_pct": rng.normal(7, 1.2, count), "speed_m_min": rng.normal(1100, 70, count)}
        return state | {"grammage": rng.choice([70.0, 80.0, 90.0], count)}

    def step(self, state, steam_kg_h, step, rng):
        steam = np.clip(steam_kg_h, 20_000, 70_000)
        count = len(steam_kg_h)
        excess = (steam - 0.5 * state["speed_m_min"] * state["grammage"]) / 9000
        state["moisture_pct"] = 7 + 0.8 * (state["moisture_pct"] - 7) - excess + rng.normal(0, 0.15, count)
        state["speed_m_min"] = 1100 + 0.95 * (state["speed_m_min"] - 1100) + rng.normal(0, 22, count)
        return 8000 - 12 * (state["moisture_pct"] - 7) ** 2 - steam / 2000

    def logging_policy(self, obs, rng):
        return np.clip(44_000 + 1500 * (obs.moisture_pct - 7) + rng.normal(0, 6000, len(obs)), 20_000, 70_000)

    def reference_policy(self, obs):
        return np.clip(0.5 * obs.speed_m_min * obs.grammage + 7200 * (obs.moisture_pct - 7), 20_000, 70_000)


TASKS = {
    "battery": Battery(),
    "silo": Silo(),
    "build_queue": BuildQueue(),
    "audits": Audits(),
    "couriers": Couriers(),
    "fermenter": Fermenter(),
    "paper_dryer": PaperDryer(),
}
