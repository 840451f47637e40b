"""Signs that a run is wasting its time. The console and the page both use these rules.

A rule reads only the metrics and the settings, so it gives the same verdict on a folder as it did during the run. It
looks at a fixed number of steps, however long the run is.
"""

import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import Any, NamedTuple

from covey.report.series import MEMORY, PATIENCE, Series, chance_margin, mean, rise
from covey.report.settings import Settings, uses_rewards

REWARD, ENTROPY, SAMPLER_KL = "critic/score/mean", "actor/entropy", "rollout_corr/k3_kl"
CUT_OFF, NO_ANSWER, ACCURACY = "response_length/clip_ratio", "reward/no_answer/mean", "reward/acc/mean"
STALENESS, FAILED_CALLS = "training/off_policy/trajectory_staleness", "tools/failed_ratio"
MAIN_RESULT = re.compile(r"val-core/.*/mean@\d+|val/loss")

SURGE_STEPS = 3
FAILED_CALLS_IN_A_ROW = 40  # with fewer, a model that gets most of its calls wrong would soon look like a dead tool

_LATENT_GAP = "rollout_corr/logprob_abs_diff_mean"
_OPTIMIZERS = {"actor": "optimizer", "critic": "critic_optimizer"}
# How far each may rise, in nats a token or a denoising step. Healthy runs stay an order of magnitude below.
_KL_LIMITS = {"actor/kl_loss": 1.0, "actor/reward_kl_penalty": 1.0, "actor/reference_kl": 1.0, "actor/ppo_kl": 0.2}
_WATCHED = (
    *(REWARD, ENTROPY, CUT_OFF, NO_ANSWER, FAILED_CALLS),
    *("train/loss", "actor/grad_norm", "critic/grad_norm", *_KL_LIMITS),
)


class Diagnosis(NamedTuple):
    kind: str  # a run tells of each kind once
    title: str
    evidence: str
    advice: str
    example: str | None = None  # the key in `EXAMPLES` of a response that shows it

    def __str__(self) -> str:
        return f"{self.title}. {self.evidence} {self.advice}"


# Which response makes the point, going by the outputs of its reward.
EXAMPLES: dict[str, Callable[[Mapping[str, Any]], bool]] = {
    "any": lambda _: True,
    "unanswered": lambda outputs: outputs.get("no_answer") == 1,
}


class _Peak(NamedTuple):
    """The best validation so far, and how training stood then. Higher is better in both."""

    step: int
    result: float
    training: list[float]


class Watch:
    """Is shown each step's metrics in order, and says what holds at that step."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._is_text = not settings.get("diffusion.method")
        self._series: dict[str, Series] = defaultdict(Series)
        self._values: Mapping[str, float] = {}
        self._patience, self._steps_without_signal = PATIENCE, 0
        self._failed_calls = 0.0  # since the last step in which more than a few went well
        self._lowest, self._highest = math.inf, -math.inf  # of any response's reward
        self._peak: _Peak | None = None
        self._two_best: list[float] = []  # of validation's results

    def see(self, step: int, values: Mapping[str, float]) -> list[Diagnosis]:
        self._note(step, values)
        found = [
            self._no_signal(),
            self._cut_off(),
            self._no_answers(),
            self._failing_tools(),
            self._entropy_collapse(),
            self._kl_blow_up(),
            *map(self._gradient_blow_up, _OPTIMIZERS),
            *map(self._skipped_update, _OPTIMIZERS),
            self._sampler_gap() or self._growing_sampler_gap() or self._growing_stale_gap(),
            self._overfitting(),
        ]
        return [diagnosis for diagnosis in found if diagnosis]

    def glance(self, values: Mapping[str, float]) -> list[Diagnosis]:
        """What one batch shows, before any training. A run may yet learn its way past it."""
        self._patience = 1
        self._note(0, values)
        return [diagnosis for diagnosis in (self._no_signal(), self._cut_off(), self._no_answers()) if diagnosis]

    def _note(self, step: int, values: Mapping[str, float]) -> None:
        # The run folder stores every value that is not finite alike.
        self._values = values = {name: v if math.isfinite(v) else math.nan for name, v in values.items()}
        noted = {name: values[name] for name in _WATCHED if name in values}
        if REWARD in values:
            low, high = values.get("critic/score/min", math.nan), values.get("critic/score/max", math.nan)
            self._lowest, self._highest = min(self._lowest, low), max(self._highest, high)
            self._steps_without_signal = 0 if low != high and self._has_advantages() else self._steps_without_signal + 1
            if self._steps_without_signal and not self._is_taught:
                noted.pop("actor/grad_norm", None)  # it is a KL loss's alone, and any reward's would dwarf it
        if FAILED_CALLS in values:
            failed = sum(values.get(f"tools/{fault}", 0) for fault in ("errors", "timeouts", "unknown"))
            self._failed_calls = self._failed_calls + failed if _is_nearly_all(values[FAILED_CALLS]) else 0
        if (gap := values.get(SAMPLER_KL, values.get(_LATENT_GAP))) is not None:
            noted["stale gap" if values.get(f"{STALENESS}_worst/max") else "gap"] = gap
        if results := [v for name, v in values.items() if name.startswith("val") and MAIN_RESULT.fullmatch(name)]:
            noted["validation"] = self._sign * mean(results)
        for series in self._series.values():
            series.is_current = False
        for name, value in noted.items():
            if math.isfinite(value):
                self._series[name].add(value)
        if math.isfinite(result := noted.get("validation", math.nan)):
            self._two_best = sorted([*self._two_best, result])[-2:]
            if result == self._two_best[-1]:
                self._peak = _Peak(step, result, self._training.last(PATIENCE))

    def _has_advantages(self) -> bool:
        """That come from the rewards. A critic's errors or a KL penalty make some even where every group is tied."""
        all_tied = self._values.get("reward/tied_groups") == 1
        estimator = str(self._settings.get("algorithm.advantage"))
        may_break_ties = estimator == "gdpo" or ":" in estimator or self._settings.get("train.step_function")
        if all_tied and not may_break_ties:
            return False
        return any(self._values.get(f"critic/advantages/{end}", not all_tied) for end in ("min", "max"))

    @property
    def _sign(self) -> int:
        """Makes higher better."""
        return 1 if uses_rewards(self._settings) else -1

    @property
    def _training(self) -> Series:
        return self._series[REWARD if self._sign > 0 else "train/loss"]

    @property
    def _is_taught(self) -> bool:
        """A run that its data or its teachers teach learns even if its rewards all tie."""
        return not uses_rewards(self._settings) or bool(self._settings.get("distillation.teachers"))

    def _is_learning(self) -> bool:
        """A young run has the benefit of the doubt: any rise over its first two steps will do."""
        rewards = self._series[REWARD]
        first, last = rewards.ends()
        return rise(first, last) > 1 if rewards.count > 3 * PATIENCE else rise(first[:2], last) > 0

    def _share_of_best(self, count: int) -> float:
        """Where the last steps' mean reward lies, from 0 at the lowest that any response got to 1 at the highest."""
        rewards, span = self._series[REWARD].last(count), self._highest - self._lowest
        return (mean(rewards) - self._lowest) / span if rewards and span > 0 else 0.0

    def _is_held_back(self, name: str) -> list[float]:
        """The latest shares of responses with some fault, if that is most of them and the run is not getting past it.

        Models start out with such faults, and some tasks never mind them: an answer may come before the cut.
        """
        series = self._series[name]
        if not (shares := series.lasting(self._patience, lambda share: share > 0.5)) or shares[-1] < shares[0] - 0.1:
            return []
        if not self._is_learning():
            return shares
        shares = series.lasting(2 * PATIENCE, lambda share: share > 0.5)
        return shares if shares and self._share_of_best(len(shares)) <= 1 - mean(shares) else []

    def _no_signal(self) -> Diagnosis | None:
        if self._is_taught or REWARD not in self._values or self._steps_without_signal < self._patience:
            return None
        if self._share_of_best(PATIENCE) > 0.99 or (self._is_text and self._values.get(ACCURACY) == 1):
            advice = "Every response gets the best reward, so stop here, or put harder problems in data.train_files."
        elif self._is_text:
            advice = (
                "Check that reward.function accepts answers like this one, and that sampling.max_response_length "
                "leaves room for them. If the problems are just hard, raise sampling.n."
            )
        else:
            advice = "Check that reward.function tells pictures apart, and that denoising.noise_level makes them vary."
        evidence = f"{_during(self._steps_without_signal)}, the responses in every group had the same reward."
        return Diagnosis("signal", "There is no learning signal", evidence, advice, "any")

    def _cut_off(self) -> Diagnosis | None:
        if not uses_rewards(self._settings) or self._settings.get("sampling.ignore_eos"):
            return None
        if not (shares := self._is_held_back(CUT_OFF)):
            return None
        limits = [name for name in ("sampling.max_response_length", "sampling.max_length") if self._settings.get(name)]
        return Diagnosis(
            "cut off",
            "Most responses are cut off",
            f"{_during(len(shares))}, {mean(shares):.0%} of them reached the length limit before they ended.",
            f"Raise {' and '.join(map(self._named, limits))}, or ask in the prompt for shorter answers.",
        )

    def _no_answers(self) -> Diagnosis | None:
        if not (shares := self._is_held_back(NO_ANSWER)):
            return None
        return Diagnosis(
            "no answers",
            "The scorer cannot extract most answers",
            f"{_during(len(shares))}, it found no answer in {mean(shares):.0%} of the responses.",
            "Ask in the prompt for the format that it looks for, or accept more: with reward.gsm8k_rule=lenient, "
            "reward.math_rule=math-verify, or your own reward.function.",
            "unanswered",
        )

    def _failing_tools(self) -> Diagnosis | None:
        shares = self._series[FAILED_CALLS].lasting(PATIENCE, _is_nearly_all)
        if not shares or self._failed_calls < FAILED_CALLS_IN_A_ROW:
            return None
        return Diagnosis(
            "tools",
            "Nearly every tool call fails",
            f"In the last {len(shares)} steps that had any, {mean(shares):.0%} raised, were overdue or named no tool, "
            "so the model may learn to do without them.",
            "The replies in the samples say why. Mend the tool, name it in the prompt, "
            f"or raise {self._named('episode.tool_timeout')}.",
        )

    def _entropy_collapse(self) -> Diagnosis | None:
        """Entropy falls in every run that learns. It has collapsed if it is gone while there is still much to learn."""
        series, count = self._series[ENTROPY], 2 * PATIENCE
        start = max(series.first, default=0)
        if self._is_taught or not (values := series.lasting(count, lambda entropy: entropy < min(0.1 * start, 0.2))):
            return None
        rewards = self._series[REWARD].last(MEMORY)[-min(MEMORY, series.count // 2) :]
        half = len(rewards) // 2
        if self._share_of_best(count) > 0.9 or rise(rewards[:half], rewards[half:]) > 1:
            return None
        return Diagnosis(
            "entropy",
            "Entropy has collapsed",
            f"It fell from {start:.3g} to {mean(values):.2g} nats a token, so the model has stopped exploring, and "
            f"the reward is stuck at {mean(rewards[half:]):.3g} where responses have reached {self._highest:.3g}.",
            f"Lower {self._named('optimizer.lr')}, or raise {self._named('algorithm.entropy_coef')} "
            f"or {self._named('algorithm.clip_high')}.",
        )

    def _kl_blow_up(self) -> Diagnosis | None:
        for name, limit in _KL_LIMITS.items():
            if name not in self._values:
                continue
            series, is_of_update = self._series[name], name == "actor/ppo_kl"
            if name == "actor/kl_loss" and self._is_text and "sum" in str(self._settings.get("algorithm.reduction")):
                continue  # it is then no figure for a token
            start = series.first[0] if series.first and not is_of_update else 0  # an adapter may begin far away
            if math.isnan(self._values[name]):
                evidence = f"{name} is not finite."
            elif values := series.lasting(SURGE_STEPS, partial(operator.lt, abs(start) + limit)):
                # A small task may rightly take a model far from where it began.
                if self._is_learning() and values[-1] < start + 10 * limit:
                    continue
                evidence = f"{name} has been over {limit:g} for {SURGE_STEPS} steps, and is now {values[-1]:.3g}."
            else:
                continue
            remedy = "raise train.prompts_per_update" if is_of_update else f"raise {self._named('algorithm.kl_coef')}"
            return Diagnosis(
                "kl", "The KL has blown up", evidence, f"Lower {self._named('optimizer.lr')}, or {remedy}."
            )
        return None

    def _gradient_blow_up(self, role: str) -> Diagnosis | None:
        series = self._series[f"{role}/grad_norm"]
        earlier = [norm for norm in series.last()[:-SURGE_STEPS] if norm]  # tied groups give a gradient of 0
        if len(earlier) < PATIENCE:
            return None
        usual = median(earlier)
        # Adam does not mind a gradient's scale, so one that comes back to where it started is no fault.
        limit = max(10 * usual, 2 * median(series.first))
        if 0 < 100 * max(series.first) < limit:  # a slow rise takes the recent median along
            usual, limit = max(series.first), 100 * max(series.first)
        if not (norms := series.lasting(SURGE_STEPS, lambda norm: norm > limit)):
            return None
        section = _OPTIMIZERS[role]
        return Diagnosis(
            f"{role} gradient",
            "The critic's gradient has blown up" if role == "critic" else "The gradient has blown up",
            f"{role}/grad_norm was about {usual:.3g}, and in the last {SURGE_STEPS} steps about {median(norms):.3g}.",
            f"Go back to a checkpoint from before, and lower {self._named(f'{section}.lr')} "
            f"or {self._named(f'{section}.max_grad_norm')}.",
        )

    def _skipped_update(self, role: str) -> Diagnosis | None:
        if not self._values.get(f"{role}/skipped_updates"):
            return None
        return Diagnosis(
            f"{role} skip",
            "An update was skipped",
            f"Its gradient was not finite; {role}/skipped_updates counts such updates.",
            f"If it goes on, lower {self._named(f'{_OPTIMIZERS[role]}.lr')}.",
        )

    @property
    def _max_sampler_kl(self) -> float:
        return self._settings.get("run.max_sampler_kl") or 0.01

    def _sampler_gap(self) -> Diagnosis | None:
        """Of fresh samples only, since stale ones differ by what was learnt meanwhile. A run's first are fresh."""
        # Not the gap between probabilities: over a large vocabulary, that stays small however wrong they are.
        if not self._is_text or not (kl := self._series["gap"].lasting(1, lambda kl: kl > self._max_sampler_kl)):
            return None
        return Diagnosis(
            "gap",
            "The sampler and the trainer disagree",
            f"The KL between them is {kl[0]:.3g}, which is over run.max_sampler_kl ({self._max_sampler_kl:g}), "
            "so the updates are biased.",
            "Try system.dtype=float32, or system.path=plain.",
        )

    def _growing_sampler_gap(self) -> Diagnosis | None:
        if self._is_text:
            advice = "Set correction.weights=token, lower optimizer.lr, or try system.dtype=float32."
            return self._growth("gap", self._max_sampler_kl / 4, advice)
        advice = "Leave system.sampler_images unset, lower optimizer.lr, or try system.dtype=float32."
        return self._growth("gap", 10 * (self._settings.get("diffusion.clip") or 1e-4), advice)

    def _growing_stale_gap(self) -> Diagnosis | None:
        advice = f"The samples are stale: lower {self._named('train.max_lag')} or {self._named('optimizer.lr')}."
        return self._growth("stale gap", 10 * self._max_sampler_kl, advice)

    def _growth(self, kind: str, floor: float, advice: str) -> Diagnosis | None:
        series = self._series[kind]
        if series.count < 2 * PATIENCE:
            return None
        start = median(series.first)
        if not (gaps := series.lasting(PATIENCE, lambda gap: gap > max(4 * start, floor))):
            return None
        name = SAMPLER_KL if self._is_text else _LATENT_GAP
        evidence = f"{name} has gone from {start:.2g} to {median(gaps):.2g}, which often comes before a collapse."
        return Diagnosis("growing gap", "The gap between the sampler and the trainer is growing", evidence, advice)

    def _overfitting(self) -> Diagnosis | None:
        series, peak, sign = self._series["validation"], self._peak, self._sign
        if not peak or not series.is_current:
            return None
        margin = chance_margin(series.last(), peak.result)
        # One result may be chance, high or low. But a run that validates only at its start and its end has no more.
        count, level = (2, mean(self._two_best)) if self._settings.get("validation.every") else (1, peak.result)
        if not (results := series.lasting(count, lambda result: result < level - margin)):
            return None
        first, now = self._training.ends()
        then = peak.training if len(peak.training) > 1 else first
        if sign * rise(then, now) <= 2:
            return None
        if sign > 0:
            title, noun = "The training reward rises while validation falls", "reward"
            advice = f"Read the responses for a way to cheat the reward. Raise {self._named('algorithm.kl_coef')}, "
        else:
            title, noun = "The training loss falls while validation's rises", "loss"
            advice = "Lower train.epochs or train.steps, "
        return Diagnosis(
            "overfitting",
            title,
            f"Since step {peak.step}, the training {noun} has gone from {mean(then):.3g} to {mean(now):.3g}, and "
            f"validation from {sign * peak.result:.3g} to {sign * results[-1]:.3g}.",
            f"{advice}or add to data.train_files. With checkpoint.best, a run keeps its best step.",
        )

    def _named(self, setting: str) -> str:
        value = self._settings.get(setting)
        return f"{setting} (now {value:g})" if isinstance(value, int | float) else setting


def _is_nearly_all(share: float) -> bool:
    return share > 0.95


def _during(num_steps: int) -> str:
    return f"For {num_steps} steps" if num_steps > 1 else "In this batch"
