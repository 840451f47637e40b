# The PPO run of AMD's verl guide. Run `covey data gsm8k` first.
# On one card, pick a model that fits, such as model.path=Qwen/Qwen2.5-0.5B-Instruct. `covey check` gives the memory.
model:
  path: Qwen/Qwen2-7B-Instruct
data:
  train_files: ~/data/gsm8k/train.parquet
  val_files: ~/data/gsm8k/test.parquet
  max_prompt_length: 1024
sampling:
  n: 1
  max_response_length: 512
validation:
  every: 10
algorithm:
  advantage: gae
optimizer:
  lr: 1e-6
critic_optimizer:
  lr: 1e-5
train:
  prompts_per_step: 1024
  prompts_per_update: 256
  epochs: 50
checkpoint: # the guide never saves
  every: 10
  keep: 2
run:
  dir: runs/ppo_gsm8k
