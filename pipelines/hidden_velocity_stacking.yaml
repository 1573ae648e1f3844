# CartPole without velocities, which frame stacking makes up for. First: python datasets/hidden_velocity.py
dataset: hidden-velocity
algorithm: bc
connectors:
  - {type: frame_stacking, frames: 4}
training: {updates: 2000}
evaluation: {env: "sample_tasks.cartpole:HiddenVelocity"}
