#!/usr/bin/env bash
# Teach Qwen-Image to spell: FlowGRPO on a LoRA adapter, with a vision-language judge that reads each picture.
#
# It reads what ../data_process/qwenimage_ocr.py wrote to $WORKSPACE/data/ocr/qwen_image, and saves to
# checkpoints/flow_grpo/qwen_image_ocr_lora. Arguments are further overrides, and win over those below.
set -euo pipefail

# One reply that loops up to the default, 4,096 tokens, would hold up the judge's whole batch.
export GENRM_OCR_MAX_TOKENS="${GENRM_OCR_MAX_TOKENS:-256}"

rows="${WORKSPACE:-$HOME}/data/ocr/qwen_image"
model=actor_rollout_ref.model actor=actor_rollout_ref.actor rollout=actor_rollout_ref.rollout
attention=to_q,to_k,to_v,to_out.0,add_q_proj,add_k_proj,add_v_proj,to_add_out
feed_forward=img_mlp.net.0.proj,img_mlp.net.2,txt_mlp.net.0.proj,txt_mlp.net.2

overrides=(
  "data.train_files='$rows/train.parquet'" "data.val_files='$rows/test.parquet'" data.max_prompt_length=256

  "$model.path=Qwen/Qwen-Image"
  "$model.lora_rank=64" "$model.lora_alpha=128" "$model.target_modules=[$attention,$feed_forward]"

  # A step draws 16 pictures for each of 32 prompts. Of a picture's 10 denoising steps, two are noisy and trained.
  data.train_batch_size=32 "$rollout.n=16"
  "$rollout.pipeline.true_cfg_scale=4" "$rollout.pipeline.max_sequence_length=256"
  "$rollout.algo.sde_window_size=2" "$rollout.algo.sde_window_range=[0,5]" "$rollout.algo.noise_level=1.2"

  reward.custom_reward_function.path=verl_omni/utils/reward_score/genrm_ocr.py
  reward.custom_reward_function.name=compute_score_ocr
  reward.reward_model.enable=True reward.reward_model.model_path=Qwen/Qwen3-VL-8B-Instruct

  # Two updates a step.
  "$actor.ppo_mini_batch_size=16" "$actor.diffusion_loss.clip_ratio=1e-5"
  "$actor.optim.lr=3e-4" "$actor.optim.weight_decay=1e-4"

  trainer.total_training_steps=300 trainer.total_epochs=15 trainer.save_freq=30
  trainer.test_freq=30 trainer.val_before_train=False trainer.log_val_generations=8
  trainer.project_name=flow_grpo trainer.experiment_name=qwen_image_ocr_lora "trainer.logger=[console,wandb]"
)

exec python3 -m verl_omni.trainer.main_diffusion "${overrides[@]}" "$@"
