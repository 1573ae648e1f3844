# One of the three jobs of `offline-rl demo`. First: python datasets/cartpole_demo.py
dataset: cartpole-demo
algorithm: bc
training: {updates: 1000}
resources: {engine: ray}
evaluation: {every: 500}
