# Passes an obstacle on one side or the other, where their average collides. First: python datasets/obstacle.py
dataset: obstacle
algorithm: flow_bc
action_chunk: {length: 8, execute: 8}
evaluation: {env: "sample_tasks.obstacle:Obstacle", episodes: 400, envs: 100, every: 0}
