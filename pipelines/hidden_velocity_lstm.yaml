# CartPole without velocities, which an LSTM makes up for. First: python datasets/hidden_velocity.py
dataset: hidden-velocity
algorithm: bc
model:
  memory: {type: lstm, burn_in: 8}
training: {updates: 2000}
evaluation: {env: "sample_tasks.cartpole:HiddenVelocity"}
