"""The REST service and its pages. It uses only the public names of offline_rl."""
