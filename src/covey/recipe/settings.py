"""Every setting, with its one default. `docs/settings.md` is generated from this file."""

import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from pydantic_core.core_schema import ValidationInfo

Files = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])]
TopK = Annotated[NonNegativeInt, BeforeValidator(lambda value: 0 if value in (-1, None) else value)]
TopP = Annotated[float, Field(gt=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, validate: Any, info: ValidationInfo) -> Any:
        """YAML reads `yes`, `on` and `off` as booleans, which would pass for 1 and 0."""
        parsed = validate(value)
        if isinstance(value, bool) and not isinstance(parsed, bool):
            raise ValueError("should be a number")
        return parsed


class ModelSettings(Section):
    path: str
    """A model on the Hugging Face Hub, or a folder that Transformers loads."""
    tokenizer: str | None = None
    """Where the tokenizer is, if not with the model."""
    chat_template: str | None = None
    """Jinja text that replaces the tokenizer's chat template."""
    trust_remote_code: bool = False
    """Run the code that comes with the model."""


class DataSettings(Section):
    train_files: Files = []
    """Parquet, JSON Lines or JSON files of problems."""
    val_files: Files = []
    """The same, for validation."""
    task: Literal["lookup"] | None = None
    """A generated task, with its own validation problems, in place of files."""
    prompt_key: str = "prompt"
    """The column that holds the prompt."""
    template_options: dict[str, Any] = {}
    """Extra variables for the chat template, such as `enable_thinking`."""
    max_prompt_length: PositiveInt = 512
    """In tokens, after the chat template."""
    overlong: Literal["error", "drop", "left", "right", "middle"] = "error"
    """What to do with a longer prompt: stop, drop its row, or cut tokens from that part of it."""
    shuffle: bool = True
    """Draw the rows in a new order in each epoch."""
    max_train_rows: PositiveInt | None = None
    """Use only this many rows: a random subset if `shuffle` is on, else the first."""
    max_val_rows: PositiveInt | None = None
    """Validate on only the first so many rows."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.task and (self.train_files or self.val_files):
            raise ValueError("data.task replaces the data files; to use your files, set data.task=null")
        if not self.task and not self.train_files:
            raise ValueError("there is nothing to train on; set data.train_files")
        return self


class SamplingSettings(Section):
    n: PositiveInt = 5
    """Responses to each prompt."""
    max_response_length: PositiveInt = 512
    """In tokens, the end token included. It also applies in validation."""
    temperature: PositiveFloat = 1.0
    """Divides the logits, in the sampler and in the trainer."""
    top_k: TopK = 0
    """Sample among only this many likeliest tokens. 0 is off."""
    top_p: TopP = 1.0
    """Then among only the likeliest tokens that hold this share of the probability. 1 is off."""


class ValidationSettings(Section):
    before_training: bool = True
    """Validate before the first step."""
    every: PositiveInt | None = None
    """Validate every so many steps. The last step is always validated."""
    n: PositiveInt = 1
    """Responses to each prompt."""
    temperature: NonNegativeFloat = 0.0
    """0 takes the likeliest token."""
    top_k: TopK = 0
    """As in `sampling`."""
    top_p: TopP = 1.0
    """As in `sampling`."""
    show: NonNegativeInt = 0
    """End the run by showing this many problems, with their first and last answers."""


class RewardSettings(Section):
    function: str | None = None
    """Your own, as `file.py:name` or `package.module:name`. Without it, each row's `data_source` picks a rule."""
    options: dict[str, Any] = {}
    """Extra keyword arguments for your function."""
    gsm8k_rule: Literal["strict", "lenient"] = "strict"
    """`strict` is verl's rule, for comparing with published figures. `lenient` finds more answers."""
    keep_special_tokens: bool = False
    """Leave special tokens in the scored text, except the end token and padding."""
    timeout: PositiveFloat = 60.0
    """Seconds that one call may run. Waiting for a worker does not count."""
    retries: NonNegativeInt = 2
    """Further tries after a call raises an error or its worker dies."""
    on_failure: Literal["stop", "skip"] = "stop"
    """When a response cannot be scored: stop the run, or leave the response out and count it."""
    workers: PositiveInt | None = None
    """Scoring processes. By default, half the cores, and at most 8."""
    concurrency: PositiveInt = 16
    """Calls of an async function that each worker runs at once."""


class AlgorithmSettings(Section):
    normalize_by_std: bool = True
    """Divide advantages by their group's standard deviation. Off gives Dr. GRPO's advantages."""
    clip_low: NonNegativeFloat = 0.2
    """The probability ratio is clipped at 1 minus this."""
    clip_high: NonNegativeFloat = 0.2
    """And at 1 plus this."""
    dual_clip: Annotated[float, Field(gt=1)] = 3.0
    """Where the advantage is negative, the ratio counts for at most this."""
    kl_coef: NonNegativeFloat = 0.0
    """Weight of the KL loss to the starting model. At 0, no reference model is loaded."""
    entropy_coef: float = 0.0
    """Weight of the entropy bonus."""


class OptimizerSettings(Section):
    lr: NonNegativeFloat = 1e-6
    """AdamW's learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.01
    """Applies to every parameter."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradients are scaled down to this norm. Null is off."""
    master_weights: bool = True
    """Keep weights, gradient sums and moments in fp32 beside a bf16 model. Off saves memory and loses small updates."""
    max_skipped_updates: PositiveInt = 5
    """An update whose gradient is not finite is skipped. This many in a row stop the run."""


class TrainSettings(Section):
    prompts_per_step: PositiveInt = 128
    """Prompts sampled in each step."""
    prompts_per_update: PositiveInt | None = None
    """Prompts in each mini-batch. By default, the whole step's."""
    passes: PositiveInt = 1
    """Times that a step goes through its mini-batches."""
    epochs: PositiveInt = 1
    """Times that the run goes through the rows. Those left over from an epoch's last full step are not drawn."""
    steps: PositiveInt | None = None
    """Run exactly this many steps, however many epochs that takes."""


class SystemSettings(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU if there is one."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """What the model computes in. `auto` is bf16 on a GPU that has it, else fp32."""
    path: Literal["auto", "fast", "plain"] = "auto"
    """`auto` takes the fast path if the model passes the parity check. `fast` stops if it does not."""
    compile: bool = True
    """On a GPU and the fast path, compile the model's layers."""
    graphs: bool = True
    """On a GPU and the fast path, replay decoding steps as CUDA graphs."""
    recompute: bool | None = None
    """Recompute activations in the backward pass. By default, only if the longest sequence needs it."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens in each forward pass of the trainer. By default, what the memory holds."""
    cache_tokens: PositiveInt | None = None
    """Size of the sampler's cache. By default, what the step can use or the memory holds."""
    max_sequences: PositiveInt | None = None
    """Responses generated at once. By default, 2,048 on a GPU and 64 on a CPU; on the plain path, 256 and 64."""


class RunSettings(Section):
    dir: str | None = None
    """The run folder. By default, a new one in `runs/`, named after the recipe."""
    name: str = "run"
    """Names the default run folder. A recipe file gives its own name."""
    dump_samples: bool = True
    """Write every response to the run folder."""
    save_model: bool = True
    """Write the model to the run folder when the run ends or is stopped."""
    max_sampler_kl: PositiveFloat = 0.01
    """Warn if the KL from the sampler to the trainer, `rollout_corr/k3_kl`, is over this."""


class Recipe(Section):
    seed: NonNegativeInt = Field(default_factory=lambda: secrets.randbelow(2**31))
    """Decides the order of the data and every sample. By default, one is drawn and recorded."""
    model: ModelSettings
    data: DataSettings
    sampling: SamplingSettings = SamplingSettings()
    validation: ValidationSettings = ValidationSettings()
    reward: RewardSettings = RewardSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    train: TrainSettings = TrainSettings()
    system: SystemSettings = SystemSettings()
    run: RunSettings = RunSettings()
