# Tries the policy on poles of other lengths than the data's 1 m. First: python datasets/cartpole_demo.py
dataset: cartpole-demo
algorithm: cql
training: {updates: 4000}
evaluation: {episodes: 60, every: 0}
callbacks:
  - {type: "sample_tasks.cartpole:PoleLengths", metres: [0.1, 0.25, 1, 2, 4, 8]}
