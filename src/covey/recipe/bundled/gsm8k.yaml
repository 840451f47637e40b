# GRPO on grade-school maths, sized for one GPU of 24 GB or more. Run `covey data gsm8k` first.
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train_files: ~/data/gsm8k/train.parquet
  val_files: ~/data/gsm8k/test.parquet
  max_prompt_length: 512
sampling:
  n: 5
  max_response_length: 1024
validation:
  every: 20
  show: 2
algorithm:
  kl_coef: 0.001
optimizer:
  lr: 1e-6
train:
  prompts_per_step: 128
  prompts_per_update: 32
  epochs: 5
