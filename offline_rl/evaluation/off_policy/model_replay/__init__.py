"""The estimator that replays the log under the policy, with a fitted dynamics model."""
