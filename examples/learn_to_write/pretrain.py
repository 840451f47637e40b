"""Pre-training on rendered text: the VAE until it is sharp, then the transformer until it half knows how to spell."""

from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from small_pipeline import build_pipeline
from torch import Tensor, nn
from words import CELL, HEIGHT, NUM_LETTERS, WIDTH, render

from covey.diffusion.families.qwen_image import pack
from covey.diffusion.source import Pipeline
from covey.rewards.images import ocr

KL_WEIGHT = 0.1
MOST_TRANSFORMER_STEPS = 1000
PROBE_EVERY = 5  # once spelling sets in, the score can rise by 0.1 in as many steps
PROBE_DENOISING_STEPS = 5


def pretrain(
    folder: Path, words: list[str], probe_words: list[str], num_vae_steps: int, stop_at: float, seed: int
) -> None:
    torch.manual_seed(seed)
    pipeline = build_pipeline()
    pipeline.set_progress_bar_config(disable=True)
    images = torch.from_numpy(np.stack([np.asarray(render(word)) for word in words]))
    pixels = images.permute(0, 3, 1, 2)[:, :, None] / 127.5 - 1  # a video of one frame
    train_vae(pipeline.vae, pixels, num_vae_steps)
    with torch.no_grad():
        latents = calibrated_latents(pipeline.vae, pixels)
        texts, _ = pipeline.encode_prompt(words)
    train_transformer(pipeline, pack(latents), texts, probe_words, stop_at)
    pipeline.save_pretrained(folder)


def train_vae(vae: Pipeline, pixels: Tensor, num_steps: int) -> None:
    optimizer = torch.optim.AdamW(vae.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, num_steps, pct_start=0.1, cycle_momentum=False)
    for step in range(1, num_steps + 1):
        crops = pixels[torch.randint(len(pixels), [6]), ..., : 3 * CELL]  # a first, a middle and a last letter
        posterior = vae.encode(crops).latent_dist
        decoded = vae.decoder(vae.post_quant_conv(posterior.sample()))  # `decode` clamps, which stops the gradient
        error = nn.functional.mse_loss(decoded, crops)
        descend(optimizer, vae, error + KL_WEIGHT * posterior.kl().mean() / crops[0].numel())
        schedule.step()
        if step % 100 == 0:
            print(f"VAE step {step}: squared error {error.item():.4f}", flush=True)


def calibrated_latents(vae: Pipeline, pixels: Tensor) -> Tensor:
    """With zero mean and unit deviation. The VAE's config gets the figures by which the pipeline undoes that."""
    latents = torch.cat([vae.encode(batch).latent_dist.mean[:, :, 0] for batch in pixels.split(64)])
    std, mean = torch.std_mean(latents, (0, 2, 3), keepdim=True)
    vae.register_to_config(latents_mean=mean.flatten().tolist(), latents_std=std.flatten().tolist())
    return (latents - mean) / std


def train_transformer(
    pipeline: Pipeline, tokens: Tensor, texts: Tensor, probe_words: list[str], stop_at: float
) -> None:
    """By flow matching. It stops on a score, since the step at which spelling sets in varies with the seed."""
    optimizer = torch.optim.AdamW(pipeline.transformer.parameters(), 3e-4, fused=True)
    for step in range(1, MOST_TRANSFORMER_STEPS + 1):
        rows = torch.randint(len(tokens), [64])
        clean, sigma = tokens[rows], torch.rand(len(rows))
        noise = torch.randn_like(clean)
        velocity = pipeline.transformer(
            hidden_states=clean.lerp(noise, sigma[:, None, None]),
            encoder_hidden_states=texts[rows],
            timestep=sigma,
            img_shapes=[[(1, 1, NUM_LETTERS)]] * len(rows),
        ).sample
        descend(optimizer, pipeline.transformer, nn.functional.mse_loss(velocity, noise - clean))
        if step % PROBE_EVERY == 0:
            score = probe(pipeline, probe_words)
            print(f"Transformer step {step}: OCR score {score:.3f}", flush=True)
            if score >= stop_at:
                return
    raise SystemExit(f"The OCR score never reached {stop_at}. Raise --vae-steps, or lower --stop-at.")


def probe(pipeline: Pipeline, words: list[str]) -> float:
    generator = torch.Generator().manual_seed(0)
    size = {"height": HEIGHT, "width": WIDTH, "num_inference_steps": PROBE_DENOISING_STEPS}
    images = pipeline(words, true_cfg_scale=1, generator=generator, **size).images
    return fmean(ocr.score(ocr.read(image, detect=False), word) for image, word in zip(images, words, strict=True))


def descend(optimizer: torch.optim.Optimizer, model: nn.Module, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
