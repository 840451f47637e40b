# A small model learns to look a number up and to answer with no other. Minutes on two cores.
seed: 0
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  task: lookup
sampling:
  n: 8
  max_response_length: 12
validation:
  every: 5
  show: 5
optimizer:
  lr: 2e-5
train:
  prompts_per_step: 8
  steps: 15
