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
        base_dim=4,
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


PIPELINES = {"qwen_image": qwen_image}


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
        "denoising": {"height": 32, "width": 48, "steps": 4, "guidance": 2, "window": 2, "window_range": [0, 3]},
        "val_denoising": {"steps": 5},
        "optimizer": {"lr": 1e-3},
        "train": {"prompts_per_step": 2, "prompts_per_update": 1, "steps": 2},
        "system": {"device": "cpu"},
        "run": {"dir": str(folder / "run")},
    }
