"""A recipe: its sections, each from a neighbouring file, and what follows from several of them together."""

import secrets
from typing import Self

from pydantic import Field, NonNegativeInt, model_validator

from covey.recipe.agreement import check_agreement
from covey.recipe.algorithm import AlgorithmSettings, CorrectionSettings, KlPenaltySettings
from covey.recipe.cluster import ClusterSettings
from covey.recipe.data import DataSettings
from covey.recipe.diffusion import (
    DenoisingSettings,
    DiffusionSettings,
    JudgeSettings,
    NftSettings,
    ValDenoisingSettings,
)
from covey.recipe.episodes import EpisodeSettings, SandboxSettings
from covey.recipe.media import MediaSettings
from covey.recipe.model import LoraSettings, ModelSettings
from covey.recipe.rewards import RewardModelSettings, RewardSettings
from covey.recipe.run import CheckpointSettings, RunSettings
from covey.recipe.sampling import SamplingSettings, ValidationSettings
from covey.recipe.section import Section
from covey.recipe.stages import DistillationSettings, DpoSettings, SupervisedSettings
from covey.recipe.system import SystemSettings
from covey.recipe.training import CriticOptimizerSettings, CriticSettings, OptimizerSettings, TrainSettings


class Recipe(Section):
    seed: NonNegativeInt = Field(default_factory=lambda: secrets.randbelow(2**31))
    """Decides the order of the data and every sample. By default, one is drawn and recorded."""
    model: ModelSettings
    lora: LoraSettings = LoraSettings()
    data: DataSettings
    media: MediaSettings = MediaSettings()
    sampling: SamplingSettings = SamplingSettings()
    episode: EpisodeSettings = EpisodeSettings()
    sandbox: SandboxSettings = SandboxSettings()
    validation: ValidationSettings = ValidationSettings()
    reward: RewardSettings = RewardSettings()
    reward_model: RewardModelSettings = RewardModelSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    supervised: SupervisedSettings = SupervisedSettings()
    dpo: DpoSettings = DpoSettings()
    distillation: DistillationSettings = DistillationSettings()
    diffusion: DiffusionSettings = DiffusionSettings()
    denoising: DenoisingSettings = DenoisingSettings()
    val_denoising: ValDenoisingSettings = ValDenoisingSettings()
    nft: NftSettings = NftSettings()
    judge: JudgeSettings = JudgeSettings()
    kl_penalty: KlPenaltySettings = KlPenaltySettings()
    correction: CorrectionSettings = CorrectionSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    critic: CriticSettings = CriticSettings()
    critic_optimizer: CriticOptimizerSettings = CriticOptimizerSettings()
    train: TrainSettings = TrainSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    system: SystemSettings = SystemSettings()
    cluster: ClusterSettings = ClusterSettings()
    run: RunSettings = RunSettings()

    @property
    def is_diffusion(self) -> bool:
        return self.diffusion.method is not None

    @property
    def is_supervised(self) -> bool:
        return self.supervised.method is not None

    @property
    def learns_from_rewards(self) -> bool:
        return not self.is_supervised and (self.distillation.use_rewards or not self.distillation.teachers)

    @property
    def uses_policy_loss(self) -> bool:
        """Whether `algorithm.loss` is applied: to the rewards' advantages, or to the teachers'."""
        return self.learns_from_rewards or self.distillation.as_advantage

    @property
    def temperature(self) -> float:
        """What the trainer divides the policy's logits by."""
        return 1.0 if self.is_supervised else self.sampling.temperature

    @property
    def has_critic(self) -> bool:
        return self.algorithm.advantage == "gae" if self.critic.enabled is None else self.critic.enabled

    @property
    def has_reference(self) -> bool:
        if self.is_supervised:
            return self.supervised.method == "dpo"
        for_diffusion = self.is_diffusion and (self.diffusion.log_kl or self.diffusion.method == "dpo")
        return bool(self.algorithm.kl_coef or self.kl_penalty.coef or for_diffusion)

    @property
    def serves_judge(self) -> bool:
        """Whether covey itself runs a judge or a reward model."""
        if self.diffusion.offline or self.is_supervised:
            return False
        return self.judge.is_served or bool(self.reward_model.path and not self.is_diffusion)

    def roles_in(self, pool: str) -> set[str]:
        """Those of this run's models that the pool holds. Teachers go where a reference would."""
        has = {
            "policy": True,
            "sampler": not self.is_supervised,
            "critic": self.has_critic,
            "reference": self.has_reference,
            "teachers": self.distillation.teachers,
            "judge": self.serves_judge,
        }
        pools = {role: self.cluster.pool_of("reference" if role == "teachers" else role) for role in has}
        return {role for role in has if has[role] and pools[role] == pool}

    @property
    def saves(self) -> bool:
        return bool(self.run.save_model or self.checkpoint.every or self.checkpoint.best)

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        check_agreement(self)
        return self

    @model_validator(mode="after")
    def _lag_is_corrected(self) -> Self:
        """With `bypass` the loss's ratio does it, if the loss has one. NFT, DPO and SFT need none."""
        has_ratio = self.is_diffusion or (self.uses_policy_loss and self.algorithm.loss != "gpg")
        is_corrected = self.correction.weights or (self.correction.bypass and has_ratio)
        if not self.train.max_lag or is_corrected or self.is_supervised or not self.diffusion.trains_on_steps:
            return self
        return self.model_copy(update={"correction": self.correction.model_copy(update={"weights": "token"})})
