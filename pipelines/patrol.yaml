# Two kinds of agent with nested spaces. The filter is among the default pieces. First: python datasets/patrol.py
dataset: patrol
algorithm: marwil
connectors:
  - {type: frame_stacking, frames: 3}
  - {type: previous_actions_rewards}
modules:
  seekers: {agents: "seeker_*", model: {hidden: [64]}}
  tracker: {agents: tracker}
training: {updates: 3000}
evaluation: {env: "sample_tasks.patrol:Patrol"}
