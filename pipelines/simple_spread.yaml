# Three agents share one module, and clone a scripted team. First: python datasets/simple_spread.py
dataset: simple-spread
algorithm: {name: bc, learning_rate: 0.003}
model: {hidden: [128, 128, 128]}
training: {updates: 30000}
evaluation: {env: "mpe2.simple_spread_v4:parallel_env", episodes: 200, envs: 50, every: 10000}
