# The GRPO run of AMD's verl guide. Run `covey data gsm8k` first.
# On one card, pick a model that fits, or add lora.rank=32. `covey check` gives the memory.
model:
  path: Qwen/Qwen2-7B-Instruct
data:
  train_files: ~/data/gsm8k/train.parquet
  val_files: ~/data/gsm8k/test.parquet
  max_prompt_length: 512
sampling:
  n: 5
  max_response_length: 1024
validation:
  every: 10
algorithm:
  kl_coef: 0.001
optimizer:
  lr: 1e-6
train:
  prompts_per_step: 1024
  prompts_per_update: 256
  epochs: 50
checkpoint: # the guide never saves
  every: 10
  keep: 2
run:
  dir: runs/grpo_gsm8k
