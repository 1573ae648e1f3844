"""Apart from the other errors, which a job's process would import the web framework for."""

import offline_rl as orl


class Busy(orl.OfflineRLError):
    """A limit has been reached for now."""
