# CartPole without velocities, which attention makes up for. First: python datasets/hidden_velocity.py
dataset: hidden-velocity
algorithm: bc
model:
  memory: {type: attention, context: 4}
training: {updates: 2000}
evaluation: {env: "sample_tasks.cartpole:HiddenVelocity"}
