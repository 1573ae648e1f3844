"""From stored episodes to training batches."""
