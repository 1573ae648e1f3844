"""The stored format: Parquet files, an episode index and a manifest."""
