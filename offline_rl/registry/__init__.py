"""Names and immutable versions of datasets."""
