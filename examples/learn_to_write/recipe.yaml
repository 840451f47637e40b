# FlowGRPO against OCR. run.py makes the pipeline and the rows, and runs this twice.
seed: 0
model:
  path: runs/learn_to_write/pipeline
data:
  train_files: runs/learn_to_write/train.jsonl
  val_files: runs/learn_to_write/test.jsonl
sampling:
  n: 8
reward:
  function: ocr
  options: {detect: false} # the picture is one line of text, so there is nothing to find first
  workers: 1 # it takes one core, and the model the other; and the control shuffles alike every time
diffusion:
  method: flow_grpo
denoising:
  height: 16
  width: 80
  steps: 5
  noise_level: 0.8
  window: 3 # the letters are chosen in the first steps
  window_range: [0, 3]
  shared_noise: true # so that a group's scores differ only by the steps that are trained
val_denoising:
  steps: 5
validation:
  n: 4
optimizer:
  lr: 1.5e-4
train:
  prompts_per_step: 8
  steps: 250
system:
  device: cpu
run:
  dump_every: 50
