"""How good a policy is: by rollouts, by logged episodes, and as one verdict."""
