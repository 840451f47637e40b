"""Tiny diffusion pipelines of the real classes, with random weights, and recipes that train them."""

import json

import diffusers
import tokenizers
import torch
import transformers

BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
PROMPTS = [
    'a door sign reading "Open Late"',
    '"Hi"',
    'a long banner over a busy market street at dusk, which says "Fresh Fish Daily" in tall red letters',
    'a mug with "Tea" on it',
]


def ids(items):
    return {item: position for position, item in enumerate(items)}


def enliven(vae, last_layer):
    """A random VAE's biases drown its input, so that every picture is nearly the same."""
    with torch.no_grad():
        for name, weight in vae.named_parameters():
            if name.endswith("bias"):
                weight.zero_()
        last_layer.weight.mul_(3)
    return vae


def qwen_image(**transformer_options):
    torch.manual_seed(0)
    shape = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (8, 4, 4)}
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, joint_attention_dim=16, **shape | transformer_options
    )
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=8,  # at 4, its norms magnify rounding a hundred times more
        z_dim=4,
        dim_mult=[1] * 4,
        num_res_blocks=1,
        temperal_downsample=[False, True, True],
        latents_mean=[0.1, -0.2, 0.0, 0.3],
        latents_std=[1.0, 1.5, 0.8, 1.2],
    )
    small = {"hidden_size": 16, "intermediate_size": 16}
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "rope_parameters": rope}
    config = transformers.Qwen2_5_VLConfig(
        text_config={"vocab_size": 272, "num_hidden_layers": 1, "bos_token_id": None, "eos_token_id": None}
        | small
        | heads,
        vision_config={"depth": 1, "num_heads": 2, "out_hidden_size": 16} | small,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, max_image_seq_len=8192, base_shift=0.5, max_shift=0.9, shift_terminal=0.02
    )
    return diffusers.QwenImagePipeline(
        scheduler=scheduler,
        vae=enliven(vae, vae.decoder.conv_out),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config).eval(),
        tokenizer=transformers.Qwen2Tokenizer(
            vocab=ids(BYTES), merges=[], extra_special_tokens=["<|im_start|>", "<|im_end|>"]
        ),
        transformer=transformer,
    )


def t5(model_class, config_class, width):
    """An encoder and its tokenizer, which spells ASCII out."""
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *map(chr, range(33, 127))]
    config = config_class(vocab_size=len(pieces), d_model=width, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, 0.0) for piece in pieces], extra_ids=0)
    return model_class(config).eval(), tokenizer


def sd3(with_t5=False):
    torch.manual_seed(0)
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=32,
        caption_projection_dim=16,
        pooled_projection_dim=16,
        pos_embed_max_size=16,
        qk_norm="rms_norm",
        dual_attention_layers=(0,),
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(4,) * 4,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        latent_channels=4,
        norm_num_groups=1,
        shift_factor=0.0609,
        scaling_factor=1.5305,
    )
    small = {"hidden_size": 8, "intermediate_size": 8, "projection_dim": 8, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(
        vocab_size=514, num_hidden_layers=2, bos_token_id=512, eos_token_id=513, **small
    )
    vocab = ids([*BYTES, *(byte + "</w>" for byte in BYTES), "<|startoftext|>", "<|endoftext|>"])
    third = t5(transformers.T5EncoderModel, transformers.T5Config, width=32) if with_t5 else (None, None)
    return diffusers.StableDiffusion3Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=enliven(vae, vae.decoder.conv_out),
        text_encoder=transformers.CLIPTextModelWithProjection(config).eval(),
        tokenizer=transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77),
        text_encoder_2=transformers.CLIPTextModelWithProjection(config).eval(),
        tokenizer_2=transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77, pad_token="!"),
        text_encoder_3=third[0],
        tokenizer_3=third[1],
        transformer=transformer,
    )


def wan(ti2v=False):
    """Wan2.1, or else Wan2.2-TI2V-5B, which draws only multiples of 32 pixels."""
    torch.manual_seed(0)
    shape = {"num_layers": 2, "attention_head_dim": 12, "num_attention_heads": 2, "ffn_dim": 32, "freq_dim": 32}
    transformer = diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, text_dim=16, **shape)
    patches = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16, "is_residual": True}
    vae = diffusers.AutoencoderKLWan(
        base_dim=8,
        z_dim=4,
        dim_mult=[1] * 4,
        num_res_blocks=1,
        latents_mean=[0.1, -0.2, 0.0, 0.3],
        latents_std=[1.0, 1.5, 0.8, 1.2],
        **patches if ti2v else {},
    )
    text_encoder, tokenizer = t5(transformers.UMT5EncoderModel, transformers.UMT5Config, width=16)
    return diffusers.WanPipeline(
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0 if ti2v else 3.0
        ),
        vae=enliven(vae, vae.decoder.conv_out),
        text_encoder=text_encoder,
        tokenizer=tokenizer,
        transformer=transformer,
        expand_timesteps=ti2v,
    )


PIPELINES = {"qwen_image": qwen_image, "sd3": sd3, "wan": wan}
# These two pad their text to the full length.
DENOISING = {"sd3": {"max_text_length": 32}, "wan": {"max_text_length": 32, "frames": 5}}


def brightness(solution_image):
    return solution_image.float().mean().item() / 255


def write_prompts(path, prompts=PROMPTS):
    rows = [
        {"prompt": prompt, "negative_prompt": " ", "reward_model": {"ground_truth": prompt.split('"')[1]}}
        for prompt in prompts
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def make_recipe(folder, family="qwen_image"):
    """Two steps of FlowGRPO, each of two mini-batches, with guidance and a window."""
    PIPELINES[family]().save_pretrained(folder / "pipeline")
    return {
        "seed": 0,
        "model": {"path": str(folder / "pipeline")},
        "data": {"train_files": write_prompts(folder / "prompts.jsonl"), "shuffle": False},
        "sampling": {"n": 4},
        "reward": {"function": "jpeg", "workers": 1},
        "diffusion": {"method": "flow_grpo"},
        "denoising": {"height": 32, "width": 48, "steps": 4, "guidance": 2, "window": 2, "window_range": [0, 3]}
        | DENOISING.get(family, {}),
        "val_denoising": {"steps": 5},
        "optimizer": {"lr": 1e-3},
        "train": {"prompts_per_step": 2, "prompts_per_update": 1, "steps": 2},
        "system": {"device": "cpu"},
        "run": {"dir": str(folder / "run")},
    }
