# Recalls a symbol 30 steps later. First: python datasets/cue.py
dataset: cue
algorithm: bc
model:
  memory: {type: attention, context: 32, layers: 1, sequence_length: 31}
training: {updates: 2000}
evaluation: {env: "sample_tasks.cue:Cue", episodes: 400, envs: 100, every: 500}
