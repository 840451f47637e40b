"""AdamW over master weights.

In bf16, a step of 1e-6 is rounded away for almost every weight. So gradients are summed, and updates applied, in
fp32, and the model's own parameters are a rounded copy that is refreshed after each update.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from covey.errors import RunError
from covey.recipe.settings import OptimizerSettings
from covey.training.weights import load_into
from covey.types import State

logger = logging.getLogger(__name__)


def kept_masters(
    parameters: Mapping[str, Tensor],
    masters: Mapping[str, Tensor],
    dtype: torch.dtype,
    settings: OptimizerSettings,
    section: str = "optimizer",
) -> dict[str, Tensor]:
    """What the optimiser is to update: the exact weights, or the parameters themselves."""
    if settings.master_weights and dtype != torch.float32:
        return {name: masters[name] for name in parameters}
    if dtype != torch.float32:
        logger.warning(f"{section}.master_weights is off, so small updates to the bf16 weights will be rounded away.")
    return {name: parameter.detach() for name, parameter in parameters.items()}


@dataclass(frozen=True)
class ParameterState:
    master: Tensor  # shares the parameter's storage if their types are the same
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor

    @classmethod
    def start(cls, master: Tensor) -> Self:
        grad, exp_avg, exp_avg_sq = (torch.zeros_like(master) for _ in range(3))
        return cls(master, grad, exp_avg, exp_avg_sq, master.new_zeros((), dtype=torch.float32))


class Optimizer:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        masters: Mapping[str, Tensor],
        settings: OptimizerSettings,
        section: str = "optimizer",
    ) -> None:
        """Both mappings are by Hugging Face name. All state is allocated now, so step 2 fits if step 1 did."""
        self.parameters = parameters
        self.settings, self._section = settings, section
        self.state = {name: ParameterState.start(masters[name]) for name in parameters}
        self._with_gradient: set[str] = set()
        self._skipped_in_a_row = 0
        self.num_updates = 0  # begun in this process
        for name, parameter in parameters.items():
            parameter.register_post_accumulate_grad_hook(partial(_collect, name, self.state[name], self._with_gradient))

    @torch.no_grad()
    def step(self, lr: float, every_parameter: bool = False) -> float | None:
        """Apply the gradients since the last call. Returns their norm before clipping, or None if it is not finite.

        In that case the weights and moments stay as they were. As in torch, so do those of a parameter that got no
        gradient, unless the step is for `every_parameter`.
        """
        names = [name for name in self.state if every_parameter or name in self._with_gradient]
        grads = [self.state[name].grad for name in names]
        norm = torch.nn.utils.get_total_norm(grads).item()
        if math.isfinite(norm):
            self.num_updates += 1
            self._apply(names, norm, lr)
        torch._foreach_zero_(grads)
        self._with_gradient.clear()

        self._skipped_in_a_row = 0 if math.isfinite(norm) else self._skipped_in_a_row + 1
        if self._skipped_in_a_row >= self.settings.max_skipped_updates:
            raise RunError(
                f"The gradient was not finite in {self._skipped_in_a_row} updates in a row, which is the limit in "
                f"{self._section}.max_skipped_updates. Try a lower {self._section}.lr, or system.dtype=float32."
            )
        return norm if math.isfinite(norm) else None

    def training_state(self) -> State:
        moments = {
            f"{name}.{part}": getattr(state, part)
            for name, state in self.state.items()
            for part in ("exp_avg", "exp_avg_sq", "step")
        }
        masters = {name: state.master for name, state in self.state.items()}
        return State({"skipped_in_a_row": self._skipped_in_a_row}, {"model": masters, "optimizer": moments})

    def restore(self, values: Mapping[str, Any]) -> None:
        """Call it once the tensors of `training_state` have been filled."""
        self._skipped_in_a_row = values["skipped_in_a_row"]
        load_into(self.parameters, ((name, state.master) for name, state in self.state.items()))

    def _apply(self, names: list[str], norm: float, lr: float) -> None:
        settings, states = self.settings, [self.state[name] for name in names]
        masters, grads = [state.master for state in states], [state.grad for state in states]
        if settings.max_grad_norm and norm + 1e-6 > settings.max_grad_norm:
            torch._foreach_mul_(grads, settings.max_grad_norm / (norm + 1e-6))
        adamw(
            masters,
            grads,
            exp_avgs=[state.exp_avg for state in states],
            exp_avg_sqs=[state.exp_avg_sq for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state.step for state in states],
            lr=lr,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            amsgrad=False,
            maximize=False,
            fused=True,
        )
        load_into({name: self.parameters[name] for name in names}, zip(names, masters, strict=True))


def _collect(name: str, state: ParameterState, with_gradient: set[str], parameter: Tensor) -> None:
    """Move a gradient into its sum as soon as it exists, so that the model's own gradients never pile up."""
    assert parameter.grad is not None
    state.grad.add_(parameter.grad)
    parameter.grad = None
    with_gradient.add(name)
