# Learns from the pixels of random play. Two frames show where the ball drifts. First: python datasets/catch.py
dataset: catch
algorithm: {name: cql, conservative_weight: 0.1, target_rate: 0.02}
connectors:
  - {type: frame_stacking, frames: 2}
training: {updates: 2000, batch_size: 128}
evaluation: {env: "sample_tasks.catch:Catch", episodes: 200, envs: 50, every: 500}
