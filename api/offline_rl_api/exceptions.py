"""The service's exceptions. Their HTTP statuses are mapped elsewhere, so that a worker needs no web framework."""

import offline_rl as orl


class Busy(orl.OfflineRLError):
    """A capacity limit has been reached, and a later retry may succeed."""


class Conflict(orl.InputError):
    """The request conflicts with the current state of a job or run."""
