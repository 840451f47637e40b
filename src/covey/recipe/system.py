"""The settings for how one device does its work. They change speed and memory, and the result only by rounding."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from covey.recipe.section import Section

Kernel = Literal["moe", "rms_norm", "rotary_pos_emb", "swiglu_mlp"]  # VeOmni's. Attention and the loss are covey's


class SystemSettings(Section):
    device: Literal["auto", "cpu", "cuda", "npu"] = "auto"
    """`cuda` is an NVIDIA or AMD GPU, and `npu` an Ascend. `auto` takes either if there is one."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """What the model computes in. `auto` is bf16 on an accelerator that has it, else fp32."""
    path: Literal["auto", "fast", "plain"] = "auto"
    """`auto` takes the fast path if the model passes the parity check. `fast` stops if that, or Triton, fails."""
    engine: Literal["covey", "vllm"] = "covey"
    """What generates text: covey's own engine, or [vLLM](reference/engines.md)."""
    engine_options: dict[str, Any] = {}
    """Further engine arguments for vLLM, such as `gpu_memory_utilization`."""
    trainer: Literal["covey", "veomni"] = "covey"
    """What builds and shards the policy and its reference: covey, or [VeOmni](reference/engines.md)."""
    trainer_kernels: dict[Kernel, str] = {}
    """VeOmni's kernels for a language model, such as `{rms_norm: liger_kernel}`. By default, torch's own."""
    compile: bool = True
    """On a GPU and the fast path, compile the model's layers, unless that fails a trial at start-up."""
    graphs: bool = True
    """On a GPU and the fast path, replay decoding steps as graphs, unless that fails a trial at start-up."""
    recompute: bool | None = None
    """Recompute activations in the backward pass. By default, in only as many layers as the memory demands."""
    offload_optimizer: bool | None = None
    """Keep the master weights and AdamW's moments in host memory. By default, only if a text run needs the room."""
    offload_reference: bool | None = None
    """Keep the reference policy and teachers on the host between passes. By default, if the GPU needs the room."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens in each forward pass of the trainer. By default, what the memory holds. It falls if that runs out."""
    cache_tokens: PositiveInt | None = None
    """Size of the sampler's cache. By default, what the step can use or the memory holds."""
    max_sequences: PositiveInt | None = None
    """Responses generated at once. By default, 2,048 to 8,192 on a GPU, or 256 on the plain path; 64 on a CPU."""
    micro_batch_images: PositiveInt | None = None
    """Images in each pass of a diffusion trainer. By default, enough to keep the device busy."""
    sampler_images: PositiveInt | None = None
    """The most images denoised at once. Trained steps take the trainer's size if that is less, to save an old pass."""
    attention: str | Annotated[list[str], Field(min_length=1)] = "native"
    """For diffusion: a Diffusers attention backend, or a list to try in turn. If none works, the run stops."""
