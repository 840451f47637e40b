"""The sections that only a diffusion run reads."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from covey.recipe.section import Section, Share

Method = Literal["flow_grpo", "flow_dppo", "grpo_guard", "nft", "dpo"]
SdeType = Literal["sde", "cps", "dance_sde"]
AdvantageMode = Literal["continuous", "positive_only", "negative_only", "one_only", "binary"]
DecaySchedule = Literal["copy", "linear_to_0_5", "delayed_linear_to_0_999"]


class DiffusionSettings(Section):
    method: Method | None = None
    """Train a diffusion pipeline, by this [method](diffusion.md#choose-a-method). Without one, a language model."""
    clip: NonNegativeFloat = 1e-4
    """The probability ratio of a denoising step is clipped at 1 plus or minus this."""
    advantage_clip: PositiveFloat = 5.0
    """Advantages are clamped to plus or minus this."""
    global_std: bool = True
    """Divide advantages by the deviation of the whole step's rewards, not of their group's."""
    log_kl: bool = False
    """Log the distance from the starting model even if `algorithm.kl_coef` is 0. It costs a pass."""
    dppo_threshold: NonNegativeFloat = 1e-5
    """`flow_dppo` stops pushing a step further once its KL from the old policy reaches this."""
    dppo_scale_kl: bool = True
    """Measure that KL in units of the step's noise."""
    dpo_beta: PositiveFloat = 2000.0
    """The strength of `dpo`'s preference."""
    offline: bool = False
    """For `dpo`: each row holds a pair of latents, and nothing is sampled or scored."""

    @property
    def trains_on_steps(self) -> bool:
        """Whether it replays the sampler's noisy steps. The others keep only the final latent."""
        return self.method not in ("nft", "dpo")


class DenoisingSettings(Section):
    height: PositiveInt = 512
    """In pixels."""
    width: PositiveInt = 512
    """In pixels."""
    frames: PositiveInt = 1
    """For a video model."""
    steps: PositiveInt = 10
    """Denoising steps."""
    guidance: NonNegativeFloat = 1.0
    """Above 1, each step also runs the negative prompt, and moves this far from it. The trainer does the same."""
    negative_prompt: str | None = None
    """For rows that have no `negative_prompt` of their own."""
    max_text_length: PositiveInt = 512
    """The most tokens of encoded text that the transformer is given."""
    sde: SdeType = "sde"
    """The [form of a noisy step](reference/algorithms.md#diffusion)."""
    noise_level: NonNegativeFloat = 1.0
    """How noisy those steps are."""
    window: PositiveInt | None = None
    """Only this many consecutive steps are noisy, and trained. By default, all but the last."""
    window_range: tuple[NonNegativeInt, PositiveInt] = (0, 5)
    """The window starts at the first of these steps or later, and ends before the second."""
    window_start: Literal["image", "step", "progressive"] = "image"
    """Draw a start for each image, or one for each training step, or move it along. The last two are MixGRPO."""
    window_seed: NonNegativeInt = 0
    """For `window_start=step`."""
    window_every: PositiveInt = 1
    """For `window_start=progressive`: the window moves on by its own size every so many training steps."""
    shared_noise: bool = False
    """A group's images start from one latent, as in DanceGRPO."""

    @model_validator(mode="after")
    def _noisy_steps_make_sense(self) -> Self:
        if self.sde == "cps" and self.noise_level >= 2:
            raise ValueError("with denoising.sde=cps, the noise is greatest at denoising.noise_level=1; lower it")
        low, high = self.window_range
        if self.window and low + self.window > high:
            raise ValueError(f"denoising.window_range [{low}, {high}] has no room for denoising.window={self.window}")
        return self


class ValDenoisingSettings(Section):
    height: PositiveInt | None = None
    """By default, as in `denoising`."""
    width: PositiveInt | None = None
    """By default, as in `denoising`."""
    frames: PositiveInt | None = None
    """By default, as in `denoising`."""
    steps: PositiveInt = 50
    """Denoising steps in validation."""
    guidance: NonNegativeFloat | None = None
    """By default, as in `denoising`."""
    noise_level: NonNegativeFloat = 0.0
    """At 0, validation draws what the stock pipeline would."""
    seed: NonNegativeInt = 42
    """Every prompt's first image starts from this seed's noise, its second from the next seed's, and so on."""

    def over(self, training: DenoisingSettings) -> DenoisingSettings:
        return training.model_copy(update=self.model_dump(exclude={"seed"}, exclude_none=True))


class NftSettings(Section):
    beta: PositiveFloat = 0.5
    """How far from the old policy the implicit positive and negative policies lie."""
    advantage_mode: AdvantageMode = "continuous"
    """What is kept of an advantage before it becomes the probability that the image is good."""
    timestep_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each image trains on this share of the schedule's timesteps."""
    min_weight: PositiveFloat = 1e-5
    """The floor under the mean error that each image's loss is divided by."""
    decay: Share | DecaySchedule = "copy"
    """The share of itself that the old policy keeps when it follows the new one: a number, or a schedule."""
    update_every: PositiveInt = 1
    """The old policy follows every so many steps."""


class JudgeSettings(Section):
    model: str | None = None
    """A model for [rewards to ask](rewards.md#a-judge). covey serves it; or with `url`, this is its name there."""
    url: str | None = None
    """Your own server that speaks the OpenAI protocol, such as `http://localhost:8000/v1`."""
    batch_size: PositiveInt = 16
    """Requests that covey's own server answers at once."""
    max_length: PositiveInt | None = None
    """Tokens in a request and its reply. By default 32,768, or 8,192 for diffusion, or the model's context if less."""
    cache_tokens: PositiveInt | None = None
    """Size of its cache. By default, 512 for each of `batch_size`; or on a GPU of its own, what the memory holds."""

    @property
    def is_served(self) -> bool:
        return bool(self.model and not self.url)
