"""Policy evaluation: rollouts, off-policy estimates, and the verdict that sums them up."""
