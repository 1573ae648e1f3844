# Pushes a T-shaped block into place, from people's demonstrations. The return is an episode's highest reward.
# First: offline-rl datasets import pusht.zarr.zip --name pusht
dataset: pusht
algorithm: flow_bc
action_chunk: {length: 8, execute: 8}
model: {hidden: [256, 256, 256]}
connectors:
  # The state is the pusher's x and y, the block's x and y, and the block's angle.
  - {type: sin_cos_angles, indices: [4]}
  - {type: relative_actions, indices: [0, 1]}
training: {updates: 40000}
evaluation: {env: "sample_tasks.pusht:HighestReward", episodes: 50, envs: 50, every: 0}
