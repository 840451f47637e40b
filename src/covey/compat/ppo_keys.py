"""The keys of `verl.trainer.main_ppo`, in versions 0.7.1 and 0.10, but for those in `features/`. A key is ignored only
if it cannot change what is learnt, beyond rounding and the draw of random numbers.
"""

from collections.abc import Callable, Mapping
from typing import Any

from covey.compat.keys import Ignored, KeyTables, Mapped, Refused, under

ACTOR, ROLLOUT, REF, MODEL = (f"actor_rollout_ref.{name}" for name in ("actor", "rollout", "ref", "model"))
CORRECTION = "algorithm.rollout_correction"
ENVIRONMENT, RAY_ADDRESS = "ray_kwargs.ray_init.runtime_env.env_vars", "ray_kwargs.ray_init.address"
ENGINES = {"optimizer": f"{ACTOR}.fsdp_config", "critic_optimizer": "critic.fsdp"}
OPTIMIZERS = {"optimizer": f"{ACTOR}.optim", "critic_optimizer": "critic.optim"}
NODES, PER_NODE, V1 = "trainer.nnodes", "trainer.n_gpus_per_node", "trainer.v1"
MODE, MAX_SPAN = f"{V1}.trainer_mode", f"{V1}.sampler.max_off_policy_threshold"

_FSDP = f"{ACTOR}.fsdp_config {REF}.fsdp_config critic.fsdp critic.model.fsdp_config"
TENSOR_PARALLEL = f"{ROLLOUT}.tensor_model_parallel_size"
SEQUENCE_PARALLEL = [
    *under(f"{ACTOR} {REF} critic {_FSDP}", "ulysses_sequence_parallel_size"),
    *under(_FSDP, "turbo_config.distributed.ulysses_parallel_size"),
]
SHARDS = under(_FSDP, "fsdp_size")


def positive_or_none(value: Any) -> Any:
    """verl says "off" with -1, 0 or null."""
    return None if isinstance(value, int | float) and value <= 0 else value


def _renamed(names: Mapping[str, str]) -> Callable[[Any], Any]:
    return lambda value: names.get(str(value), value)


_KL_NAMES = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}
kl_name = _renamed(_KL_NAMES | {f"{old}+": f"{new}+" for old, new in _KL_NAMES.items()})


def _optimizer(prefix: str, section: str, lr: float) -> dict[str, Mapped]:
    return {
        f"{prefix}.lr": Mapped(lr, f"{section}.lr"),
        f"{prefix}.betas": Mapped([0.9, 0.999], f"{section}.betas"),
        f"{prefix}.weight_decay": Mapped(0.01, f"{section}.weight_decay"),
        f"{prefix}.clip_grad": Mapped(1.0, f"{section}.max_grad_norm", lambda v: None if v == float("inf") else v),
        f"{prefix}.lr_scheduler_type": Mapped("constant", f"{section}.schedule"),
        f"{prefix}.lr_warmup_steps": Mapped(-1, f"{section}.warmup_steps", lambda value: max(0, value or 0)),
        f"{prefix}.lr_warmup_steps_ratio": Mapped(0.0, f"{section}.warmup_ratio", lambda value: value or 0.0),
        f"{prefix}.min_lr_ratio": Mapped(0.0, f"{section}.min_lr_ratio", lambda value: value or 0.0),
        f"{prefix}.num_cycles": Mapped(0.5, f"{section}.cycles"),
        f"{prefix}.override_optimizer_config": Mapped({}, "", None),
        f"{ENGINES[section]}.model_dtype": Mapped("fp32", f"{section}.master_weights", None),
    }


MAPPED = {
    "covey": Mapped({}, "", None),
    "data.train_files": Mapped("~/data/rlhf/gsm8k/train.parquet", "data.train_files"),
    "data.val_files": Mapped("~/data/rlhf/gsm8k/test.parquet", "data.val_files"),
    "data.prompt_key": Mapped("prompt", "data.prompt_key"),
    "data.apply_chat_template_kwargs": Mapped({}, "data.template_options", lambda value: value or {}),
    "data.shuffle": Mapped(True, "data.shuffle", bool),
    "data.train_max_samples": Mapped(-1, "data.max_train_rows", positive_or_none),
    "data.val_max_samples": Mapped(-1, "data.max_val_rows", positive_or_none),
    "data.train_batch_size": Mapped(1024, "train.prompts_per_step"),
    "data.gen_batch_size": Mapped(None, "", None),
    "data.max_prompt_length": Mapped(512, "data.max_prompt_length"),
    "data.max_response_length": Mapped(512, "sampling.max_response_length"),
    "data.truncation": Mapped("error", "data.overlong"),
    "data.filter_overlong_prompts": Mapped(False, "", None),
    "data.seed": Mapped(None, "seed", None),
    "data.trust_remote_code": Mapped(False, "", None),
    f"{MODEL}.path": Mapped("~/models/deepseek-llm-7b-chat", "model.path"),
    f"{MODEL}.tokenizer_path": Mapped(None, "model.tokenizer"),
    f"{MODEL}.custom_chat_template": Mapped(None, "model.chat_template"),
    f"{MODEL}.trust_remote_code": Mapped(False, "model.trust_remote_code", None),
    f"{MODEL}.override_config": Mapped({}, "model.config_options", None),
    f"{MODEL}.lora_rank": Mapped(0, "lora.rank", None),
    f"{MODEL}.lora_alpha": Mapped(16, "lora.alpha", None),
    f"{MODEL}.target_modules": Mapped("all-linear", "lora.targets", None),
    f"{MODEL}.exclude_modules": Mapped(None, "lora.exclude", None),
    f"{MODEL}.target_parameters": Mapped(None, "lora.target_parameters", None),
    f"{MODEL}.lora_adapter_path": Mapped(None, "lora.adapter"),
    f"{ROLLOUT}.n": Mapped(1, "sampling.n"),
    f"{ROLLOUT}.temperature": Mapped(1.0, "sampling.temperature"),
    f"{ROLLOUT}.top_k": Mapped(-1, "sampling.top_k"),
    f"{ROLLOUT}.top_p": Mapped(1.0, "sampling.top_p"),
    f"{ROLLOUT}.ignore_eos": Mapped(False, "sampling.ignore_eos", bool),
    f"{ROLLOUT}.max_model_len": Mapped(None, "sampling.max_length"),
    f"{ROLLOUT}.prompt_length": Mapped("${data.max_prompt_length}", "", None),
    f"{ROLLOUT}.response_length": Mapped("${data.max_response_length}", "", None),
    f"{ROLLOUT}.seed": Mapped(42, "", None),
    f"{ROLLOUT}.name": Mapped(None, "", None),
    f"{ROLLOUT}.val_kwargs.n": Mapped(1, "validation.n"),
    f"{ROLLOUT}.val_kwargs.temperature": Mapped(0.0, "validation.temperature"),
    f"{ROLLOUT}.val_kwargs.top_k": Mapped(-1, "validation.top_k"),
    f"{ROLLOUT}.val_kwargs.top_p": Mapped(1.0, "validation.top_p"),
    f"{ACTOR}.ppo_mini_batch_size": Mapped(256, "train.prompts_per_update"),
    f"{ACTOR}.ppo_epochs": Mapped(1, "train.passes"),
    f"{ACTOR}.shuffle": Mapped(False, "train.reshuffle", bool),
    f"{ACTOR}.policy_loss.loss_mode": Mapped("vanilla", "algorithm.loss", None),
    f"{ACTOR}.clip_ratio": Mapped(0.2, "", None),
    f"{ACTOR}.clip_ratio_low": Mapped(0.2, "algorithm.clip_low", None),
    f"{ACTOR}.clip_ratio_high": Mapped(0.2, "algorithm.clip_high", None),
    f"{ACTOR}.clip_ratio_c": Mapped(3.0, "algorithm.dual_clip"),
    f"{ACTOR}.tau_pos": Mapped(1.0, "algorithm.tau_pos"),
    f"{ACTOR}.tau_neg": Mapped(1.05, "algorithm.tau_neg"),
    f"{ACTOR}.loss_agg_mode": Mapped("token-mean", "algorithm.reduction"),
    f"{ACTOR}.loss_scale_factor": Mapped(None, "algorithm.reduction_length"),
    f"{ACTOR}.entropy_coeff": Mapped(0.0, "algorithm.entropy_coef"),
    f"{ACTOR}.use_kl_loss": Mapped(False, "", None),
    f"{ACTOR}.kl_loss_coef": Mapped(0.001, "algorithm.kl_coef", None),
    f"{ACTOR}.kl_loss_type": Mapped("low_var_kl", "algorithm.kl_estimator", None),
    f"{ACTOR}.fsdp_config.dtype": Mapped("bfloat16", "system.dtype", None),
    f"{ACTOR}.fsdp_config.mixed_precision.param_dtype": Mapped(None, "", None),
    f"{ACTOR}.checkpoint.save_contents": Mapped(["model", "optimizer", "extra"], "checkpoint.export", None),
    f"{ACTOR}.checkpoint.load_contents": Mapped(None, "", None),
    **_optimizer(f"{ACTOR}.optim", "optimizer", 1e-6),
    **_optimizer("critic.optim", "critic_optimizer", 1e-5),
    "critic.enable": Mapped(None, "critic.enabled"),
    "critic.model.path": Mapped(None, "critic.path"),
    "critic.model.override_config": Mapped({}, "critic.config_options", None),
    "critic.model.trust_remote_code": Mapped(False, "", None),
    "critic.model.lora_rank": Mapped(0, "", None),
    "critic.model.lora_adapter_path": Mapped(None, "", None),
    "critic.cliprange_value": Mapped(0.5, "critic.clip"),
    "critic.ppo_mini_batch_size": Mapped(None, "critic.prompts_per_update"),
    "critic.ppo_epochs": Mapped(None, "critic.passes"),
    "critic.shuffle": Mapped(None, "critic.reshuffle"),
    "critic.loss_agg_mode": Mapped(None, "critic.reduction"),
    "critic.checkpoint.load_contents": Mapped(None, "", None),
    "algorithm.adv_estimator": Mapped(
        "gae", "algorithm.advantage", _renamed({"grpo_vectorized": "grpo", "rloo_vectorized": "rloo"})
    ),
    "algorithm.gamma": Mapped(1.0, "algorithm.gamma"),
    "algorithm.lam": Mapped(1.0, "algorithm.lam"),
    "algorithm.norm_adv_by_std_in_grpo": Mapped(True, "algorithm.normalize_by_std", bool),
    "algorithm.gdpo_reward_keys": Mapped(None, "algorithm.output_weights", None),
    "algorithm.gdpo_reward_weights": Mapped(None, "", None),
    "algorithm.use_kl_in_reward": Mapped(False, "", None),
    "algorithm.kl_penalty": Mapped("kl", "kl_penalty.estimator", None),
    "algorithm.kl_ctrl.type": Mapped("fixed", "", None),
    "algorithm.kl_ctrl.kl_coef": Mapped(0.001, "kl_penalty.coef", None),
    "algorithm.kl_ctrl.target_kl": Mapped(0.1, "kl_penalty.target", None),
    "algorithm.kl_ctrl.horizon": Mapped(10_000, "kl_penalty.horizon", None),
    "algorithm.filter_groups.enable": Mapped(False, "", None),
    "algorithm.filter_groups.metric": Mapped("reward", "train.filter_by", None),
    "algorithm.filter_groups.max_num_gen_batches": Mapped(0, "train.max_filter_rounds", None),
    f"{CORRECTION}.rollout_is": Mapped(None, "correction.weights", None),
    f"{CORRECTION}.rollout_is_threshold": Mapped(None, "correction.max_weight", None),
    f"{CORRECTION}.rollout_is_batch_normalize": Mapped(False, "correction.normalize", None),
    f"{CORRECTION}.rollout_rs": Mapped(None, "correction.reject", None),
    f"{CORRECTION}.rollout_rs_threshold": Mapped(None, "", None),
    f"{CORRECTION}.bypass_mode": Mapped(False, "correction.bypass", None),
    f"{CORRECTION}.loss_type": Mapped("ppo_clip", "", None),
    "trainer.total_epochs": Mapped(30, "train.epochs", None),
    "trainer.total_training_steps": Mapped(None, "train.steps", None),
    "trainer.critic_warmup": Mapped(0, "critic.warmup_steps", lambda value: max(0, (value or 0) - 1)),
    "trainer.val_before_train": Mapped(True, "validation.before_training", bool),
    "trainer.val_only": Mapped(False, "validation.only", bool),
    "trainer.test_freq": Mapped(-1, "validation.every", positive_or_none),
    "trainer.save_freq": Mapped(-1, "checkpoint.every", positive_or_none),
    "trainer.max_actor_ckpt_to_keep": Mapped(None, "checkpoint.keep", positive_or_none),
    "trainer.resume_mode": Mapped("auto", "", None),
    "trainer.resume_from_path": Mapped(None, "checkpoint.resume", None),
    "trainer.project_name": Mapped("verl_examples", "run.project"),
    "trainer.experiment_name": Mapped("gsm8k", "run.name"),
    "trainer.default_local_dir": Mapped("checkpoints/${trainer.project_name}/${trainer.experiment_name}", "run.dir"),
    "trainer.logger": Mapped(["console", "wandb"], "run.trackers", None),
    "trainer.log_val_generations": Mapped(0, "run.tracked_samples", lambda value: value or 0),
    "trainer.rollout_data_dir": Mapped(None, "run.samples_dir"),
    "trainer.validation_data_dir": Mapped(None, "run.validation_dir"),
    "trainer.device": Mapped("cuda", "system.device", None),
    PER_NODE: Mapped(8, "cluster.devices", None),
    NODES: Mapped(1, "cluster.nodes", None),
    SEQUENCE_PARALLEL[0]: Mapped(1, "cluster.sequence_parallel", None),
    **dict.fromkeys(SEQUENCE_PARALLEL[1:], Mapped(1, "", None)),
    SHARDS[0]: Mapped(-1, "cluster.shards", None),
    **dict.fromkeys(SHARDS[1:], Mapped(-1, "", None)),
    TENSOR_PARALLEL: Mapped(2, "cluster.tensor_parallel", None),
    MODE: Mapped("sync", "", None),
    MAX_SPAN: Mapped(8, "", None),
    f"{V1}.colocate_async.num_warmup_batches": Mapped(1, "", None),
    f"{V1}.separate_async.num_warmup_batches": Mapped(1, "", None),
    f"{ROLLOUT}.nnodes": Mapped(0, "", None),
    f"{ROLLOUT}.n_gpus_per_node": Mapped(f"${{{PER_NODE}}}", "", None),
    RAY_ADDRESS: Mapped(None, "", None),
    ENVIRONMENT: Mapped({}, "", None),
}

# Of keys that are not mapped, but that other values often refer to, or that a copy of verl's whole config holds.
OTHER_DEFAULTS = {
    **{f"data.{kind}_key": f"{kind}s" for kind in ("image", "video", "audio")},
    f"{ACTOR}.ppo_max_token_len_per_gpu": 16384,
    f"{ROLLOUT}.max_num_batched_tokens": 8192,
}

# A plain `+` may add these, since one of the two versions lacks them or gives them no value.
ADDABLE = (
    *("algorithm.filter_groups.", "critic.fsdp.", f"{ROLLOUT}.seed"),
    *("critic.optim.betas", "critic.model.trust_remote_code", "critic.model.lora_"),
    *(*SEQUENCE_PARALLEL, *SHARDS, V1, f"{ROLLOUT}.nnodes", f"{ROLLOUT}.n_gpus_per_node", "rollout."),
)

OLDER = {
    f"{ACTOR}.grad_clip": f"{ACTOR}.optim.clip_grad",
    "critic.grad_clip": "critic.optim.clip_grad",
    "critic.model.fsdp_config.model_dtype": "critic.fsdp.model_dtype",
    **{f"{prefix}.warmup_style": f"{prefix}.lr_scheduler_type" for prefix in OPTIMIZERS.values()},
    **{f"{ACTOR}.policy_loss.{name}": f"{ACTOR}.{name}" for name in ("tau_pos", "tau_neg")},
    **{key.replace("algorithm", f"{ACTOR}.policy_loss"): key for key in MAPPED if key.startswith(CORRECTION)},
}

_MODELS, _OPTIMS = f"{MODEL} critic.model {REF}.model", " ".join(OPTIMIZERS.values())

REFUSED = [
    Refused(
        [
            *under("data", "datagen.path custom_dataloader"),
            *under("trainer", "checkpoint_callback_class v1.sampler.custom_sampler.path"),
            f"{ROLLOUT}.agent.custom_async_server.path",
        ],
        "a user's own class",
    ),
    Refused(
        under(_MODELS, "external_lib"),
        "a user's own class",
        [None, "verl_omni.models.transformers.qwen3_omni_thinker"],  # covey loads the thinker by itself
    ),
    Refused(
        ["data.sampler.class_path"],
        "a sampler class of your own",
        fix="A run could not resume exactly with one. +covey.data.weights mixes files; your own step can pick rows.",
    ),
    Refused(
        under(f"{ROLLOUT}.agent", "agent_loop_config_path agent_loop_manager_class"),
        "an agent loop class of your own",
        fix="Write it as a function, and give that as +covey.episode.function; see docs/tools.md.",
    ),
    Refused(
        ["model_engine", "*.megatron.*", "*.torchtitan.*", *under(f"{ACTOR} {REF} critic", "strategy")],
        "another training engine, such as Megatron",
        [None, "dp", "fsdp", "fsdp2", "fsdp_turbo", "veomni"],
        "Without its keys, the same model trains on covey's own.",
    ),
    Refused(
        [
            *under(ROLLOUT, "quantization quantization.linear quantization.moe quantization_config_file"),
            "*.qat.enable",
            f"{ROLLOUT}.engine_kwargs.*.quantization",
        ],
        "quantisation",
    ),
    Refused(under(_OPTIMS, "optimizer"), "an optimiser other than AdamW", ["AdamW"]),
    Refused(under(_OPTIMS, "optimizer_impl"), "an optimiser other than torch's AdamW", ["torch.optim"]),
    Refused(under(_OPTIMS, "zero_indexed_step"), "a schedule that counts steps from 1", [True]),
    Refused(
        [f"{MODEL}.lora.rank", f"{MODEL}.lora.adapter_path"],
        "Megatron's LoRA",
        fix=f"Use {MODEL}.lora_rank and lora_adapter_path.",
    ),
    Refused(["critic.model.lora.rank"], "LoRA on the critic"),
    Refused(["critic.loss_scale_factor"], "a loss scale for the critic alone", fix=f"Use {ACTOR}.loss_scale_factor."),
    Refused([f"{REF}.model.path"], "a reference other than the starting model", same_as=f"{MODEL}.path"),
    Refused(
        under(_MODELS, "hf_config_path"),
        "a config from another folder",
        fix=f"Change its fields with +{MODEL}.override_config.NAME=VALUE.",
        same_as=f"{MODEL}.path",
    ),
    Refused(under(_MODELS, "mtp.enable mtp.enable_train"), "multi-token prediction"),
    Refused(["algorithm.use_pf_ppo"], "resampling by reward (PF-PPO)"),
    Refused([f"{CORRECTION}.score_centering"], "score centering"),
    Refused([f"{ROLLOUT}.repetition_penalty"], "a repetition penalty", [None, 1]),
    Refused([f"{ROLLOUT}.enable_rollout_routing_replay"], "replaying the sampler's choice of experts"),
    Refused(under(f"{ACTOR} {REF}", "router_replay.mode"), "replaying the choice of experts", [None, "disabled"]),
    Refused([f"{ROLLOUT}.skip_rollout", f"{ROLLOUT}.skip.enable", "skip.*.enable"], "training on cached samples"),
    Refused(["data.reward_fn_key"], "another column to pick the scorer", ["data_source"], "Name it data_source."),
]

SPEED_NAMES = """
    ppo_micro_batch_size ppo_micro_batch_size_per_gpu log_prob_micro_batch_size log_prob_micro_batch_size_per_gpu
    forward_micro_batch_size forward_micro_batch_size_per_gpu ppo_infer_micro_batch_size_per_gpu use_dynamic_bsz
    log_prob_use_dynamic_bsz ppo_max_token_len_per_gpu log_prob_max_token_len_per_gpu forward_max_token_len_per_gpu
    ppo_infer_max_token_len_per_gpu ulysses_sequence_parallel_size use_torch_compile use_remove_padding
    use_fused_kernels use_liger use_shm use_prefix_grouper enable_gradient_checkpointing enable_activation_offload
    entropy_checkpointing entropy_from_logits_with_chunking entropy_from_logits_chunk_size sum_pi_squared_checkpointing
    pad_to_length attn_implementation fused_kernel_options.* tiled_mlp.* checkpoint.async_save
"""
_FSDP_NAMES = """
    param_offload optimizer_offload grad_offload offload_policy reshard_after_forward fsdp_size forward_prefetch
    use_orig_params forward_only strategy dtype model_dtype *
"""
_ENGINE_NAMES = """
    mode dtype data_parallel_size expert_parallel_size
    pipeline_model_parallel_size gpu_memory_utilization standalone_gpu_memory_utilization max_num_batched_tokens
    max_num_seqs enable_chunked_prefill enable_prefix_caching enforce_eager cudagraph_capture_sizes free_cache_engine
    enable_sleep_mode load_format layered_summon multi_stage_wake_up update_weights_bucket_megabytes scheduling_policy
    ray_actor_max_concurrency external_kv_cache_invalidation skip_tokenizer_init full_determinism router_config_path
    agent.num_workers checkpoint_engine.* engine_kwargs.* disaggregation.* mtp mtp.* limit_images sglang_rollout_mode
    server.*
"""

FOR_SPEED = "they tune only speed and memory, which covey plans itself"
SWITCHED_OFF = "they belong to features that this command does not switch on"
ALWAYS_LOGGED = "covey always works these out and logs them"
IDLE = "they do nothing in verl either"

IGNORED = [
    Ignored(
        [
            *("*profiler.*", "hydra.*", "*._target_", "trainer.npu_profile.*", "trainer.profile_steps"),
            *under(ROLLOUT, "trace.* prometheus.* disable_log_stats moe_load_balance_metrics_interval"),
            *under("trainer", "wandb_proxy default_hdfs_dir del_local_ckpt_after_load esi_redundant_time"),
        ],
        "covey has none of verl's profilers, tracing or remote copies; +covey.run.profile_step=N traces a step",
    ),
    Ignored(
        [*under(f"{ACTOR} critic {_FSDP}", "seed data_loader_seed"), "data.validation_shuffle"],
        "data.seed decides all of covey's random numbers",
    ),
    Ignored(["ray_kwargs.*", "ray_init.*"], "covey takes only address and runtime_env.env_vars from Ray's options"),
    Ignored(
        under(V1, "separate_async.parameter_sync_step separate_async.sync_compatible sampler.max_off_policy_strategy"),
        "covey sends the weights once a step, and never samples further ahead than the lag",
    ),
    Ignored(
        [
            *under(f"{ACTOR} {REF} {ROLLOUT} critic {_MODELS}", SPEED_NAMES),
            *under(_FSDP, _FSDP_NAMES),
            *under(ROLLOUT, _ENGINE_NAMES),
            *under("actor_rollout_ref", "hybrid_engine nccl_timeout"),
            *under("data", "val_batch_size dataloader_num_workers filter_overlong_prompts_workers use_shm"),
            *under("trainer", "balance_batch use_legacy_worker_impl use_v1 v1.* ray_wait_register_center_timeout"),
            *("transfer_queue.*", "algorithm.filter_groups.max_inflight_gen_batches"),
            *(f"{MODEL}.lora.merge", f"{REF}.model.override_config.attn_implementation"),
        ],
        FOR_SPEED,
    ),
    Ignored([*under(ROLLOUT, "calculate_log_probs logprobs_mode"), f"{ACTOR}.calculate_entropy"], ALWAYS_LOGGED),
    Ignored(
        ["trainer.max_critic_ckpt_to_keep", "critic.checkpoint.save_contents", f"{ACTOR}.checkpoint.strict"],
        "a checkpoint always holds the whole run, critic included",
    ),
    Ignored(
        [
            *under(ROLLOUT, "do_sample val_kwargs.do_sample over_sample_rate multi_turn.enable"),
            *under(
                "data", "return_raw_chat return_raw_input_ids return_full_prompt return_multi_modal_inputs tokenizer"
            ),
            *under(_OPTIMS, "total_training_steps"),
            *under(f"{ACTOR} {REF} critic", "rollout_n"),
            *under("critic.model", "tokenizer_path custom_chat_template"),
        ],
        IDLE,
    ),
    Ignored(
        [
            *under(ROLLOUT, "agent.custom_async_server.name topk_log_probs quantization.* skip_dump_dir skip.*"),
            f"{ACTOR}.calculate_sum_pi_squared",
            *under(f"{ACTOR}.policy_loss", "clip_cov_ratio clip_cov_lb clip_cov_ub kl_cov_ratio ppo_kl_coef dro_beta"),
            *under("data", "sampler.class_name datagen.name"),
            *under(_MODELS, "lora.* mtp.*"),
            *under("critic.model", "lora_alpha target_modules exclude_modules"),
            *("algorithm.pf_ppo.*", "skip.*"),
            *("*.qat", "*.qat.*", "*.router_replay.*"),
        ],
        SWITCHED_OFF,
    ),
]

# Keys that verl no longer has, or never had, and where their users should look.
HINTS = {
    "trainer.seed": "data.seed",
    f"{ACTOR}.tis_imp_ratio_cap": f"{CORRECTION}.rollout_is_threshold",
    **{f"{prefix}.eps": f"{prefix}.override_optimizer_config.eps" for prefix in OPTIMIZERS.values()},
}

TABLES = KeyTables(MAPPED, OLDER, REFUSED, IGNORED, HINTS)
