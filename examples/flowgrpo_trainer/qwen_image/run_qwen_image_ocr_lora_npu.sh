#!/usr/bin/env bash
# run_qwen_image_ocr_lora.sh, as VeRL-Omni sets it for Ascend NPUs: a wider clip range, and TensorBoard.
# covey cannot use an NPU yet, so this takes a GPU if there is one, and else the CPU. Arguments are further overrides.
set -euo pipefail

overrides=(
  trainer.device=npu actor_rollout_ref.model.attn_backend=_native_npu
  actor_rollout_ref.actor.diffusion_loss.clip_ratio=1e-4
  trainer.project_name=flow_grpo_npu trainer.experiment_name=qwen_image_ocr_lora_npu
  "trainer.logger=[console,tensorboard]"
)

exec bash "$(dirname "${BASH_SOURCE[0]}")/run_qwen_image_ocr_lora.sh" "${overrides[@]}" "$@"
