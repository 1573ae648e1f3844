"""From a job to a finished run: set-up, the loop, the evaluation schedule and sweeps."""
