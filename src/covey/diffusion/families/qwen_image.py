"""Qwen-Image."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from covey import devices
from covey.data.ocr import SYSTEM_PROMPT
from covey.diffusion.families.family import Family, Messages, Text, check_size, dynamic_shift
from covey.diffusion.families.qwen_attention import fuse_attention, padded, takes_masks
from covey.diffusion.source import Pipeline, Source, Transformer
from covey.errors import UserError
from covey.recipe.diffusion import DenoisingSettings

NUM_TEMPLATE_TOKENS = 34  # that come before the user's words, and that the transformer was trained without
MOST_TEXT_TOKENS = 1024
# Of an image. Memory holds few images' activations, and a pass over so few small ones waits for the host to launch its
# kernels. Over larger ones it does not, and the mask would slow an attention that is more of the work.
MOST_JOINED_TOKENS = 2048


class QwenImage(Family):
    pipeline_class = "QwenImagePipeline"
    default_negative = None
    guides_dpo = False
    sees_padding = False
    compiles_first_block = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.tokenizer, self.scheduler = source.load("tokenizer"), source.load("scheduler")
        self.pixels_per_latent = 2 ** len(source.skeleton("vae").temperal_downsample)
        config = self.skeleton.config
        if config.guidance_embeds or config.zero_cond_t or config.use_additional_t_cond:
            raise UserError(f"{source.path} is a distilled, editing or layered Qwen-Image, which covey cannot train.")

    def render(self, messages: Messages) -> str:
        """Not by the tokenizer's template, whose own system prompt has another length than the one that is dropped."""
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": SYSTEM_PROMPT}, *messages]
        turns = "".join(f"<|im_start|>{message['role']}\n{message['content']}<|im_end|>\n" for message in messages)
        return f"{turns}<|im_start|>assistant\n"

    def doubt(self, prompt: str) -> str | None:
        if prompt.startswith(f"<|im_start|>system\n{SYSTEM_PROMPT}<|im_end|>"):
            return None
        return (
            f"Qwen-Image drops the first {NUM_TEMPLATE_TOKENS} tokens as its own system message, so with another it "
            "may drop the user's first words. Remove the rows' system message, and model.chat_template"
        )

    def latent_shape(self, settings: DenoisingSettings) -> tuple[int, ...]:
        scale = self.pixels_per_latent
        check_size(settings, multiple=2 * scale)
        return self.skeleton.config.in_channels // 4, settings.height // scale, settings.width // scale

    def num_tokens(self, settings: DenoisingSettings) -> int:
        _, height, width = self.latent_shape(settings)
        return height * width // 4

    def sigmas(self, settings: DenoisingSettings) -> Tensor:
        if settings.steps == 1:  # the scheduler would divide 0 by 0, stretching it to its last sigma
            return torch.tensor([1.0, 0.0])
        scheduler = copy.deepcopy(self.scheduler)
        shift = dynamic_shift(scheduler, self.num_tokens(settings))
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / settings.steps, settings.steps), mu=shift)
        return scheduler.sigmas

    def encode(self, pipeline: Pipeline, prompt: str, max_length: int, device: torch.device) -> Text:
        ids = self.tokenizer(prompt, return_tensors="pt").input_ids
        ids = ids[:, : NUM_TEMPLATE_TOKENS + min(max_length, MOST_TEXT_TOKENS)]  # the encoder is causal
        if ids.shape[1] <= NUM_TEMPLATE_TOKENS:
            raise UserError(
                f"Qwen-Image drops a prompt's first {NUM_TEMPLATE_TOKENS} tokens as its template, which leaves nothing "
                f"of {prompt!r:.200}. Remove the row's own system message, or raise data.max_prompt_length."
            )
        states = pipeline.text_encoder.model(input_ids=ids.to(device), use_cache=False).last_hidden_state
        return Text(states[0, NUM_TEMPLATE_TOKENS:])

    def velocity(self, transformer: Transformer, latents: Tensor, sigma: Tensor, text: Text) -> Tensor:
        return _call(transformer, latents, sigma, text.states.expand(len(latents), -1, -1))

    def joins_texts(self, transformer: Transformer, latents: Tensor) -> bool:
        return _num_patches(latents) <= MOST_JOINED_TOKENS and takes_masks(transformer)

    def joint_velocity(self, transformer: Transformer, latents: Tensor, sigma: Tensor, texts: Sequence[Text]) -> Tensor:
        states, mask = padded([text.states for text in texts], len(latents), _num_patches(latents))
        latents, sigma = (torch.cat([each] * len(texts)) for each in (latents, sigma))
        return _call(transformer, latents, sigma, states, attention_mask=mask)

    def guide(self, positive: Tensor, negative: Tensor, scale: float) -> Tensor:
        return unpack(guide_tokens(pack(positive), pack(negative), scale), positive.shape[2])

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        mean, std = (latents.new_tensor(vae.config[name])[:, None, None] for name in ("latents_mean", "latents_std"))
        return vae.decode((latents * std + mean)[:, :, None].to(vae.dtype)).sample[:, :, 0]

    def specialize(self, transformer: Transformer, sigmas: Tensor) -> None:
        for layer in (transformer.img_in, transformer.txt_in):
            layer.register_forward_hook(_like_a_blocks_output)
        if devices.runs_triton(transformer.device):
            fuse_attention(transformer)
        self._tabulate(transformer, sigmas)

    @torch.no_grad()
    def _tabulate(self, transformer: Transformer, sigmas: Tensor) -> None:
        """Replace the modulation layers, a third of all the weights, with tables of what they would compute.

        They see nothing but the timestep. So its embedding becomes a one-hot row, and each layer a matrix whose
        columns are its outputs. The model's own forward pass then looks them up, exactly.
        """
        places = [(block, name) for block in self.blocks(transformer) for name in ("img_mod", "txt_mod")]
        layers = [transformer.time_text_embed, transformer.norm_out, *(getattr(*place) for place in places)]
        sigmas = sigmas.to(transformer.device, transformer.dtype).unique()
        is_trained = any(weight.requires_grad for layer in layers for weight in layer.parameters())
        if is_trained or len(sigmas) > transformer.inner_dim:
            return
        embeddings = transformer.time_text_embed(sigmas, sigmas)
        for block, name in places:
            setattr(block, name, _Table(getattr(block, name)(embeddings)))
        last = transformer.norm_out
        last.linear, last.silu = _Table(last.linear(last.silu(embeddings))), nn.Identity()
        transformer.time_text_embed = _OneHot(sigmas)


def _call(transformer: Transformer, latents: Tensor, sigma: Tensor, states: Tensor, **for_attention: Tensor) -> Tensor:
    count, _, height, width = latents.shape
    (packed,) = transformer(
        hidden_states=pack(latents),
        encoder_hidden_states=states,
        timestep=sigma,
        img_shapes=[[(1, height // 2, width // 2)]] * count,
        attention_kwargs=for_attention or None,
        return_dict=False,
    )
    return unpack(packed, height)


def _num_patches(latents: Tensor) -> int:
    return latents.shape[2] * latents.shape[3] // 4


def pack(latents: Tensor) -> Tensor:
    """[images, channels, height, width] -> [images, tokens, 4 x channels], a token for each 2 x 2 patch."""
    return nn.functional.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2).contiguous()


def unpack(tokens: Tensor, height: int) -> Tensor:
    return nn.functional.pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (height // 2, -1)).contiguous(), 2)


def guide_tokens(positive: Tensor, negative: Tensor, scale: float) -> Tensor:
    """Guidance turns each token's velocity, and leaves its length."""
    guided = negative + scale * (positive - negative)
    return guided * (positive.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True))


def _like_a_blocks_output(_: nn.Module, __: Any, output: Tensor) -> Tensor:
    """No view, and in need of a gradient, so that the first block can run the others' compiled code."""
    return output.clone().requires_grad_(torch.is_grad_enabled())


class _Table(nn.Module):
    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.rows = nn.Parameter(rows, requires_grad=False)  # not a buffer, so that the model's twins share it

    def forward(self, one_hot: Tensor) -> Tensor:
        return one_hot @ self.rows


class _OneHot(nn.Module):
    def __init__(self, sigmas: Tensor) -> None:
        super().__init__()
        self.sigmas = nn.Parameter(sigmas, requires_grad=False)

    def forward(self, timestep: Tensor, *_: Any) -> Tensor:
        matches = (timestep[:, None] == self.sigmas).to(timestep.dtype)
        return matches / matches.sum(1, keepdim=True)  # NaN for a timestep that has no row, not a wrong answer
