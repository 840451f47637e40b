"""The keys of `verl_omni.trainer.main_diffusion`. VeRL-Omni is built on verl, so these tables add to verl's."""

from covey.compat import ppo_keys
from covey.compat.features import datasets, distillation, episodes, media, reward_models, rewards, sandbox
from covey.compat.keys import Ignored, KeyTables, Mapped, Refused, matches, under
from covey.compat.ppo_keys import ACTOR, CORRECTION, FOR_SPEED, IDLE, MODEL, REF, ROLLOUT, SWITCHED_OFF

LOSS, PIPELINE, ALGO = f"{ACTOR}.diffusion_loss", f"{ROLLOUT}.pipeline", f"{ROLLOUT}.algo"
VAL_PIPELINE, VAL_ALGO = f"{ROLLOUT}.val_kwargs.pipeline", f"{ROLLOUT}.val_kwargs.algo"
FUNCTION, JUDGE = "reward.custom_reward_function", "reward.reward_model"
ENGINE = "diffusion/model_engine"
SDE_NAMES = ("sde_type", "sde_window_size", "sde_window_range")

_AS_IN_VERL = [
    *("covey", "ray_kwargs.*", "algorithm.norm_adv_by_std_in_grpo", f"{CORRECTION}.*", f"{FUNCTION}.*"),
    *under("data", "*_files *_max_samples prompt_key shuffle seed train_batch_size max_prompt_length"),
    *under("data", "filter_overlong_prompts apply_chat_template_kwargs trust_remote_code"),
    *under(MODEL, "tokenizer_path custom_chat_template trust_remote_code lora_* *_modules"),
    *under(ROLLOUT, "n name prompt_length val_kwargs.n nnodes n_gpus_per_node"),
    *under(ACTOR, "ppo_mini_batch_size ppo_epochs shuffle use_kl_loss kl_loss_coef optim.* checkpoint.*"),
    *under(f"{ACTOR}.fsdp_config", "dtype mixed_precision.param_dtype fsdp_size"),
    *(f"{REF}.fsdp_config.fsdp_size", f"{ppo_keys.V1}.*"),
    *under("trainer", "total_* val_* *_freq max_actor_* resume_* *_name *_dir log* device n_gpus_per_node nnodes"),
]

MAPPED = {
    **{key: mapped for key, mapped in (rewards.KEYS + ppo_keys.TABLES).mapped.items() if matches(key, _AS_IN_VERL)},
    ENGINE: Mapped("dp_diffusion", "", None),
    "data.truncation": Mapped("left", "data.overlong"),  # what VeRL-Omni does, though its config says `error`
    f"{MODEL}.path": Mapped("~/models/Qwen/Qwen-Image", "model.path"),
    f"{MODEL}.algorithm": Mapped("flow_grpo", "denoising.window_start", None),
    f"{MODEL}.lora_alpha": Mapped(64, "lora.alpha", None),
    f"{MODEL}.lora_init_weights": Mapped("gaussian", "lora.init", None),
    f"{MODEL}.attn_backend": Mapped("_flash_3_varlen_hub", "system.attention", None),
    f"{ACTOR}.optim.eps": Mapped(None, "optimizer.eps", lambda value: 1e-8 if value is None else value),
    f"{ACTOR}.veomni_config.mixed_precision_param_dtype": Mapped("bfloat16", "", None),
    f"{LOSS}.loss_mode": Mapped(f"${{{MODEL}.algorithm}}", "diffusion.method", None),
    f"{LOSS}.clip_ratio": Mapped(1e-4, "diffusion.clip"),
    f"{LOSS}.adv_clip_max": Mapped(5.0, "diffusion.advantage_clip"),
    f"{LOSS}.kl_mask_threshold": Mapped(1e-5, "diffusion.dppo_threshold"),
    f"{LOSS}.add_kl_coefficient": Mapped(True, "diffusion.dppo_scale_kl", bool),
    f"{LOSS}.dpo_beta": Mapped(2000.0, "diffusion.dpo_beta"),
    f"{LOSS}.mix_beta": Mapped(0.5, "nft.beta"),
    f"{LOSS}.adaptive_weight_min": Mapped(1e-5, "nft.min_weight"),
    f"{LOSS}.ref_kl_coef": Mapped(0.0, "", None),
    f"{ROLLOUT}.seed": Mapped(None, "", None),
    f"{ROLLOUT}.dtype": Mapped("bfloat16", "system.dtype", None),
    f"{ROLLOUT}.rollout_adapter": Mapped("default", "", None),
    f"{ROLLOUT}.val_kwargs.seed": Mapped(42, "val_denoising.seed"),
    f"{PIPELINE}.height": Mapped(512, "denoising.height"),
    f"{PIPELINE}.width": Mapped(512, "denoising.width"),
    f"{PIPELINE}.num_frames": Mapped(1, "denoising.frames"),
    f"{PIPELINE}.num_inference_steps": Mapped(10, "denoising.steps"),
    f"{PIPELINE}.max_sequence_length": Mapped(512, "denoising.max_text_length"),
    f"{PIPELINE}.true_cfg_scale": Mapped(1.0, "denoising.guidance", None),
    f"{PIPELINE}.guidance_scale": Mapped(1.0, "", None),
    f"{PIPELINE}.output_type": Mapped(None, "", None),
    f"{ALGO}.noise_level": Mapped(1.0, "denoising.noise_level"),
    f"{ALGO}.sde_type": Mapped("sde", "denoising.sde"),
    f"{ALGO}.sde_window_size": Mapped(None, "denoising.window"),
    f"{ALGO}.sde_window_range": Mapped(None, "denoising.window_range", lambda value: value or [0, 5]),
    f"{ALGO}.sample_strategy": Mapped("random", "", None),
    f"{ALGO}.sde_window_seed": Mapped(0, "denoising.window_seed"),
    f"{ALGO}.iters_per_group": Mapped(1, "denoising.window_every"),
    f"{VAL_PIPELINE}.height": Mapped(None, "val_denoising.height"),
    f"{VAL_PIPELINE}.width": Mapped(None, "val_denoising.width"),
    f"{VAL_PIPELINE}.num_frames": Mapped(None, "val_denoising.frames"),
    f"{VAL_PIPELINE}.num_inference_steps": Mapped(50, "val_denoising.steps"),
    f"{VAL_PIPELINE}.true_cfg_scale": Mapped(1.0, "val_denoising.guidance", None),
    f"{VAL_PIPELINE}.guidance_scale": Mapped(1.0, "", None),
    f"{VAL_PIPELINE}.output_type": Mapped(None, "", None),
    f"{VAL_ALGO}.noise_level": Mapped(0.0, "val_denoising.noise_level"),
    **{f"{VAL_ALGO}.{name}": Mapped(None, "", None) for name in SDE_NAMES},
    "algorithm.adv_estimator": Mapped(f"${{{MODEL}.algorithm}}", "", None),
    "algorithm.global_std": Mapped(True, "diffusion.global_std", bool),
    "algorithm.trainer_type": Mapped("policy_gradient", "", None),
    "algorithm.sample_source": Mapped("online", "diffusion.offline", None),
    "algorithm.paired_preference": Mapped(False, "", None),
    "algorithm.adv_mode": Mapped("continuous", "nft.advantage_mode"),
    "algorithm.timestep_fraction": Mapped(1.0, "nft.timestep_share"),
    "algorithm.old_policy_decay": Mapped(None, "", None),
    "algorithm.old_policy_decay_schedule": Mapped("copy", "nft.decay"),
    "algorithm.old_policy_update_interval": Mapped(1, "nft.update_every"),
    "reward.reward_manager.name": Mapped("VisualRewardManager", "", None),
    "reward.reward_functions": Mapped({}, "reward.parts", None),
    f"{JUDGE}.enable": Mapped(False, "", None),
    f"{JUDGE}.model_path": Mapped(None, "judge.model", None),
    f"{JUDGE}.enable_resource_pool": Mapped(False, "", None),
    f"{JUDGE}.nnodes": Mapped(0, "", None),
    f"{JUDGE}.n_gpus_per_node": Mapped(8, "", None),
    "trainer.experiment_name": Mapped("ocr", "run.name"),
    "trainer.rollout_data_save_freq": Mapped(1, "run.dump_every", None),
}

# A plain `+` may add these, since VeRL-Omni's config lacks them or gives them no value.
ADDABLE = (f"{PIPELINE}.guidance_scale", f"{VAL_PIPELINE}.guidance_scale", f"{ROLLOUT}.val_kwargs.seed")

OLDER = {
    f"{ACTOR}.grad_clip": f"{ACTOR}.optim.clip_grad",
    f"{ACTOR}.optim.warmup_style": f"{ACTOR}.optim.lr_scheduler_type",
    **{key.replace("algorithm", ACTOR): key for key in MAPPED if key.startswith(CORRECTION)},
}

SYNONYMS = {
    ("trainer.resume_mode", "enable"): "auto",
    ("trainer.device", "gpu"): "cuda",
    (f"{MODEL}.lora_init_weights", "True"): "uniform",  # PEFT's name for its default
}

_REPLAYED = [key for key in MAPPED if key.startswith((f"{PIPELINE}.", f"{ALGO}.")) and "output_type" not in key]
_TEXT_FEATURES = [module.FEATURE for module in (datasets, distillation, episodes, reward_models, sandbox)]

# The first that matches a key decides, so these outrank verl's.
REFUSED = [
    Refused(
        [f"{MODEL}.architecture"],
        "a pipeline other than Qwen-Image, Stable Diffusion 3.5 or Wan",
        [None, "QwenImagePipeline", "StableDiffusion3Pipeline", "WanPipeline"],
        "docs/extending.md says how to add one.",
    ),
    Refused([f"{MODEL}.config_path"], "a transformer's config from another folder"),
    Refused([f"{MODEL}.transformer_subfolder"], "a transformer from another folder", [None, "transformer"]),
    Refused([f"{MODEL}.target_parameters"], "LoRA on bare parameters"),
    Refused([f"{ACTOR}.use_distill_loss", "actor_rollout_ref.teacher.*"], "distillation from a teacher"),
    Refused([f"{ACTOR}.loss_scale_factor"], "a scale for the loss"),
    Refused([f"{ACTOR}.optim.optimizer"], "an optimiser other than AdamW", ["AdamW", "adamw"]),
    Refused(under(f"{ACTOR}.optim", "lr_min lr_start"), "VeOmni's schedules", fix="Use min_lr_ratio."),
    Refused([f"{ACTOR}.optim.lr_decay_ratio"], "VeOmni's schedules", [None, 1], "Use min_lr_ratio."),
    Refused(under(f"{ACTOR} {REF}", "strategy"), "another training engine", [None, "fsdp", "fsdp2", "veomni"]),
    Refused(under(f"{ALGO} {VAL_ALGO} {MODEL}.algo", "sde_contiguous"), "a window of scattered steps", [None, True]),
    Refused(under(f"{PIPELINE} {VAL_PIPELINE} {MODEL}.pipeline", "shift"), "another shift than Wan's 5", [None, 5]),
    *(
        Refused([key.replace(ROLLOUT, MODEL)], "a trainer that differs from the sampler", [None], f"Set {key}.", key)
        for key in _REPLAYED
    ),
    Refused(
        [f"{VAL_PIPELINE}.max_sequence_length"],
        "another text length in validation",
        same_as=f"{PIPELINE}.max_sequence_length",
    ),
    Refused([f"{ROLLOUT}.agent.default_agent_loop"], "another agent loop", [None, "diffusion_single_turn_agent"]),
    Refused(["data.negative_prompt_key"], "another column of negative prompts", ["negative_prompt"]),
    Refused(["reward.aggregation"], "another way to combine rewards than their weighted sum", ["weighted_sum"]),
    Refused(
        [f"{MODEL}.external_lib", "data.custom_cls.path", *under("reward.reward_manager", "module.path source")],
        "a user's own class",
        [
            *(None, "register", "importlib", "pkg://verl_omni.reward_loop.reward_manager"),
            *("verl_omni.pipelines.qwen_image_dpo", "pkg://verl_omni.utils.dataset.offline_dpo_dataset"),
        ],
    ),
    Refused(under("data", "image_key video_key audio_key"), "images, video or audio in a diffusion model's prompts"),
    *(feature.refusal("for diffusion models") for feature in _TEXT_FEATURES),
    *rewards.KEYS.refused,
    *ppo_keys.REFUSED,
]

IGNORED = [
    Ignored(
        [*under(f"{ACTOR}.fsdp_config {ACTOR}.veomni_config", "model_dtype"), f"{MODEL}.lora_dtype"],
        "covey keeps the weights that it trains in fp32",
    ),
    Ignored([f"{ROLLOUT}.rollout_attn_backend"], "the sampler uses the trainer's attention"),
    Ignored(
        under(MODEL, "model_type policy_state_adapters extra_tokenizers extra_tokenizers.*"),
        "they follow from the method and the pipeline",
    ),
    Ignored(
        [
            *under("trainer", "video_fps rollout_data_max_samples validation_data_max_samples"),
            *under(f"{PIPELINE} {VAL_PIPELINE} {MODEL}.pipeline", "frame_rate"),
        ],
        "covey writes all samples, and videos at its own frame rate",
    ),
    Ignored([f"{ACTOR}.checkpoint.save_lora_only"], "a checkpoint holds only the weights that are trained"),
    Ignored(
        ["*_parallel_size", *under(ROLLOUT, "ulysses_degree ring_degree text_encoder_tp_size")],
        "they tune only speed, and covey gives each device whole images",
    ),
    Ignored(
        [
            *under(f"{ACTOR} {REF}", "veomni_config.* enable_timestep_staging use_no_sync_for_gradient_accumulation"),
            *under(MODEL, "fsdp_layer_prefixes use_regional_compile regional_compile_options.*"),
            *under(ROLLOUT, "step_execution max_num_* max_prompt_embed_length max_model_len vae_*"),
            *(f"{ROLLOUT}.*prompt_embed_cache*", f"{JUDGE}.rollout.*"),
            *(f"{ACTOR}.optim.fused", "actor_rollout_ref.separate", "trainer.ray_master_port_range"),
        ],
        FOR_SPEED,
    ),
    Ignored(["data.max_response_length", f"{MODEL}.pipeline.output_type"], IDLE),
    Ignored([*under(ACTOR, "distill_loss_mode distill_loss_coef"), "data.custom_cls.collate_fn"], SWITCHED_OFF),
    *rewards.KEYS.ignored,
    *ppo_keys.IGNORED,
    Ignored([pattern for feature in _TEXT_FEATURES for pattern in feature.patterns], SWITCHED_OFF),
    Ignored([*media.KEYS.mapped, *under("data", "image_patch_size mm_processor_kwargs.*")], SWITCHED_OFF),
]

HINTS = {"trainer.seed": "data.seed", f"{ACTOR}.clip_ratio": f"{LOSS}.clip_ratio"}

TABLES = KeyTables(MAPPED, OLDER, REFUSED, IGNORED, HINTS, SYNONYMS)
