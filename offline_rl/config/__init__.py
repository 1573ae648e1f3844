"""The job: its settings, its YAML file and its trials."""
