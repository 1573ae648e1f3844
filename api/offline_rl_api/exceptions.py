"""The service's own errors. They are apart from their statuses, so that a job's process needs no web framework."""

import offline_rl as orl


class Busy(orl.OfflineRLError):
    """A limit has been reached for now."""


class Conflict(orl.InputError):
    """The request does not fit the present state of things."""
