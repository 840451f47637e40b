#!/usr/bin/env bash
# run_qwen_image_ocr_lora.sh, as VeRL-Omni sets it for VeOmni: all weights are trained, at a lower rate and with no
# guidance. Where VeOmni is not installed, covey's own trainer does the work. Arguments are further overrides.
set -euo pipefail

# VeRL-Omni's script reads data/ocr itself, though its guide prepares the rows in data/ocr/qwen_image.
rows="${WORKSPACE:-$HOME}/data/ocr"
if [[ ! -e "$rows/train.parquet" && -e "$rows/qwen_image/train.parquet" ]]; then
  rows+=/qwen_image
fi
model=actor_rollout_ref.model

overrides=(
  diffusion/model_engine=veomni_diffusion
  "data.train_files='$rows/train.parquet'" "data.val_files='$rows/test.parquet'"
  "~$model.lora_rank" "~$model.lora_alpha" "~$model.target_modules" # back to their defaults: no adapter
  actor_rollout_ref.actor.optim.lr=3e-5 actor_rollout_ref.rollout.pipeline.true_cfg_scale=1
  trainer.experiment_name=qwen_image_ocr_veomni
)

exec bash "$(dirname "${BASH_SOURCE[0]}")/run_qwen_image_ocr_lora.sh" "${overrides[@]}" "$@"
