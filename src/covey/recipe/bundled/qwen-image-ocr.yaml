# Teach Qwen-Image to spell, by FlowGRPO with a judge that reads each picture. Run `covey data ocr` first.
model:
  path: Qwen/Qwen-Image
lora:
  rank: 64
  alpha: 128
  init: gaussian
  targets: [to_q, to_k, to_v, to_out.0, add_q_proj, add_k_proj, add_v_proj, to_add_out,
            img_mlp.net.0.proj, img_mlp.net.2, txt_mlp.net.0.proj, txt_mlp.net.2]
data:
  train_files: ~/data/ocr/qwen_image/train.parquet
  val_files: ~/data/ocr/qwen_image/test.parquet
  max_prompt_length: 256
  overlong: left
sampling:
  n: 16
diffusion:
  method: flow_grpo
  clip: 1e-5
denoising:
  guidance: 4
  max_text_length: 256
  noise_level: 1.2
  window: 2
reward:
  function: ocr_judge
  options: {max_tokens: 256} # or one reply that loops would hold up its whole batch
  timeout: 600 # calls wait in the judge's queue
judge:
  model: Qwen/Qwen3-VL-8B-Instruct
optimizer:
  lr: 3e-4
  weight_decay: 1e-4
train:
  prompts_per_step: 32
  prompts_per_update: 16
  steps: 300
  max_epochs: 15
validation:
  before_training: false
  every: 30
checkpoint:
  every: 30
run:
  dir: runs/qwen-image-ocr
