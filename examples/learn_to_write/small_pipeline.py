"""Qwen-Image's own classes, at a size that a CPU can train."""

import diffusers
import transformers

from covey.diffusion.families.qwen_image import SYSTEM_PROMPT
from covey.diffusion.source import Pipeline

LATENT_CHANNELS = 4
TEXT_WIDTH = 32


def build_pipeline() -> Pipeline:
    """With random weights."""
    tokenizer = _tokenizer()
    return diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, max_image_seq_len=8192, base_shift=0.5, max_shift=0.9, shift_terminal=0.02
        ),
        vae=diffusers.AutoencoderKLQwenImage(
            base_dim=8, z_dim=LATENT_CHANNELS, dim_mult=[1, 2, 2, 4], num_res_blocks=1
        ),
        text_encoder=_text_encoder(len(tokenizer)),
        tokenizer=tokenizer,
        transformer=diffusers.QwenImageTransformer2DModel(
            in_channels=4 * LATENT_CHANNELS,
            out_channels=LATENT_CHANNELS,
            joint_attention_dim=TEXT_WIDTH,
            num_layers=2,
            num_attention_heads=3,
            attention_head_dim=32,
            axes_dims_rope=(4, 4, 24),  # frames, rows, columns: a line of text has only columns
        ),
    )


def _tokenizer() -> transformers.Qwen2Tokenizer:
    """It knows the words of the template, so that the 34 tokens which the pipeline drops are just those, and it
    spells everything else."""
    untrained = transformers.Qwen2Tokenizer(extra_special_tokens=["<|im_start|>", "<|im_end|>"])
    texts = ["system", "user", "assistant", SYSTEM_PROMPT]
    return untrained.train_new_from_iterator(texts, vocab_size=512, show_progress=False)


def _text_encoder(vocab_size: int) -> transformers.Qwen2_5_VLForConditionalGeneration:
    """It is never trained: random embeddings are enough to tell letters apart."""
    shape = {"hidden_size": TEXT_WIDTH, "intermediate_size": TEXT_WIDTH}
    text = {
        "vocab_size": vocab_size,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e6},
        "bos_token_id": None,
        "eos_token_id": None,
    }
    vision = {"depth": 1, "num_heads": 2, "out_hidden_size": TEXT_WIDTH}
    config = transformers.Qwen2_5_VLConfig(text_config=shape | text, vision_config=shape | vision)
    return transformers.Qwen2_5_VLForConditionalGeneration(config).eval()
