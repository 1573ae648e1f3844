"""Connector pieces and their three pipelines: env-to-module, learner and module-to-env."""
