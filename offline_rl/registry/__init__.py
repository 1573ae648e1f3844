"""Names and versions of datasets, runs and promoted policies."""
