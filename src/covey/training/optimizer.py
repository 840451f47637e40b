"""AdamW over master weights.

In bf16, a step of 1e-6 is rounded away for almost every weight. So gradients are summed, and updates applied, in
fp32, and the model's own parameters are a rounded copy that is refreshed after each update.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from covey import devices
from covey.errors import RunError
from covey.recipe.training import OptimizerSettings
from covey.training.offload import Piece, host_copies, host_zeros, stream_through
from covey.training.team import UNSHARDED, Team, local
from covey.training.weights import load_into
from covey.types import State

logger = logging.getLogger(__name__)


def kept_masters(
    parameters: Mapping[str, Tensor],
    masters: Mapping[str, Tensor],
    dtype: torch.dtype,
    settings: OptimizerSettings,
    section: str = "optimizer",
    on_host: bool = False,
) -> dict[str, Tensor]:
    """What the optimiser is to update: the exact weights, or the parameters themselves, which stay where they are."""
    if settings.master_weights and dtype != torch.float32:
        exact = [masters[name] for name in parameters]
        return dict(zip(parameters, host_copies(exact, _device_of(parameters)) if on_host else exact, strict=True))
    if dtype != torch.float32:
        logger.warning(f"{section}.master_weights is off, so small updates to the bf16 weights will be rounded away.")
    return {name: local(parameter).detach() for name, parameter in parameters.items()}


@dataclass(frozen=True)
class ParameterState:
    master: Tensor  # shares the parameter's storage if their types are the same
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor  # always on the device


class _GradientSums:
    """A sum holds rubbish until its first gradient is written over it, so none has to be zeroed."""

    def __init__(self, masters: Mapping[str, Tensor], device: torch.device) -> None:
        self._masters, self._device = masters, device
        self.tensors: dict[str, Tensor] = {}
        self.begun: set[str] = set()

    def allocate(self) -> None:
        """All at once, or they would be scattered among a pass's activations, and cut up the free memory."""
        self.tensors = self.tensors or {
            name: torch.empty_like(master, device=self._device) for name, master in self._masters.items()
        }

    def collect(self, name: str, parameter: Tensor) -> None:
        """Move a gradient into its sum as soon as it exists, so that the model's own gradients never pile up."""
        assert parameter.grad is not None
        if name in self.begun:
            self.tensors[name].add_(local(parameter.grad))
        else:
            self.tensors[name].copy_(local(parameter.grad))
            self.begun.add(name)
        parameter.grad = None

    def take(self, every_parameter: bool) -> dict[str, Tensor]:
        """They are good until the next gradient comes."""
        if every_parameter and (idle := [total for name, total in self.tensors.items() if name not in self.begun]):
            torch._foreach_zero_(idle)
        taken = {name: total for name, total in self.tensors.items() if every_parameter or name in self.begun}
        self.begun.clear()
        return taken


class Optimizer:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        masters: Mapping[str, Tensor],
        settings: OptimizerSettings,
        section: str = "optimizer",
        *,
        on_host: bool = False,
        keeps_sums: bool = True,
        team: Team = UNSHARDED,
    ) -> None:
        """Both mappings are by Hugging Face name. The moments are allocated here, so step 2 fits if step 1 did.

        `on_host` puts them on the host, where `kept_masters` must have put the masters. Unless it `keeps_sums`, it can
        take gradients and steps only while `summing`. Of a sharded model, it has and updates this rank's rows.
        """
        self.parameters = {name: local(parameter) for name, parameter in parameters.items()}
        self.device, self.team = _device_of(parameters), team
        self._rows = {name: team.rows(len(parameter)) for name, parameter in parameters.items() if team.is_sharded}
        self.settings, self._section, self.on_host = settings, section, on_host
        exact = [masters[name] for name in parameters]
        moments = [host_zeros(exact, self.device) if on_host else list(map(torch.zeros_like, exact)) for _ in range(2)]
        self.state = {
            name: ParameterState(master, exp_avg, exp_avg_sq, torch.zeros((), dtype=torch.float32, device=self.device))
            for name, master, exp_avg, exp_avg_sq in zip(parameters, exact, *moments, strict=True)
        }
        self._rounded = {name for name, own in self.parameters.items() if masters[name].data_ptr() != own.data_ptr()}
        self._sums = _GradientSums(dict(zip(parameters, exact, strict=True)), self.device)
        if keeps_sums:
            self._sums.allocate()
        self._skipped_in_a_row = 0
        self._unchecked: Callable[[], float | None] | None = None  # the last step's outcome
        self.num_updates = 0  # begun in this process
        for name, parameter in parameters.items():
            parameter.register_post_accumulate_grad_hook(partial(self._sums.collect, name))

    @contextmanager
    def summing(self) -> Iterator[None]:
        """The gradients' sums take up memory only in here. On the way out, it waits for the last step to be done."""
        if self.on_host:  # then the device is nearly full, and blocks of the sampler's sizes would waste some of it
            devices.drop_spare_blocks(self.device)
        self._sums.allocate()
        try:
            yield
            self._check_last_step()
            devices.Mark(self.device).wait()
        finally:
            self.drop_gradients()
            self._sums.tensors = {}

    def drop_gradients(self) -> None:
        """Forget the backward passes since the last step, even one that was cut short."""
        self._sums.begun.clear()
        for parameter in self.parameters.values():
            parameter.grad = None

    def step(self, lr: float, every_parameter: bool = False) -> float | None:
        """Apply the gradients since the last call. Returns their norm before clipping, or None if it is not finite.

        In that case the weights and moments stay as they were. As in torch, so do those of a parameter that got no
        gradient, unless the step is for `every_parameter`.
        """
        outcome = self.begin_step(lr, every_parameter)
        self._check_last_step()
        return outcome()

    @torch.no_grad()
    def begin_step(self, lr: float, every_parameter: bool = False) -> Callable[[], float | None]:
        """Queue a `step`, so that the host can go on to the next passes. The function waits for its result.

        If too many have been skipped, the error comes from the next step, or at the end of `summing`.
        """
        self._check_last_step()
        grads = self._sums.take(every_parameter)
        read_norm = self._apply(grads, lr) if grads else lambda: torch.zeros(())

        @cache
        def outcome() -> float | None:
            if math.isfinite(norm := read_norm().item()):
                self._skipped_in_a_row = 0
                return norm
            self._skipped_in_a_row += 1
            self.num_updates -= 1
            return None

        self._unchecked = outcome
        return outcome

    def training_state(self) -> State:
        moments = {
            f"{name}.{part}": getattr(state, part)
            for name, state in self.state.items()
            for part in ("exp_avg", "exp_avg_sq", "step")
        }
        masters = {name: state.master for name, state in self.state.items()}
        rows = {name + part: rows for name, rows in self._rows.items() for part in ("", ".exp_avg", ".exp_avg_sq")}
        return State({"skipped_in_a_row": self._skipped_in_a_row}, {"model": masters, "optimizer": moments}, rows=rows)

    def whole(self, parts: Mapping[str, Tensor]) -> Iterable[tuple[str, Tensor]]:
        """The parameters, or tensors that are sharded as they are, one at a time. Every rank must read them all."""
        if not self.team.is_sharded:
            return parts.items()
        return ((name, self.team.whole(part, self._rows[name].total)) for name, part in parts.items())

    def whole_masters(self) -> dict[str, Tensor] | None:
        """Every rank must ask, and only the first gets them."""
        if not self.team.is_sharded:
            return {name: state.master for name, state in self.state.items()}
        return self.team.collect((name, state.master, self._rows[name].total) for name, state in self.state.items())

    def restore(self, values: Mapping[str, Any]) -> None:
        """Call it once the tensors of `training_state` have been filled."""
        self._skipped_in_a_row = values["skipped_in_a_row"]
        load_into(self.parameters, ((name, state.master) for name, state in self.state.items()))

    def _check_last_step(self) -> None:
        outcome, self._unchecked = self._unchecked, None
        if outcome and outcome() is None and self._skipped_in_a_row >= self.settings.max_skipped_updates:
            raise RunError(
                f"The gradient was not finite in {self._skipped_in_a_row} updates in a row, which is the limit in "
                f"{self._section}.max_skipped_updates. Try a lower {self._section}.lr, or system.dtype=float32."
            )

    def _apply(self, grads: Mapping[str, Tensor], lr: float) -> Callable[[], Tensor]:
        """A guarded kernel clips, and holds back if the norm is not finite, so the host need not see the norm first."""
        norm, most = self._norm(grads), self.settings.max_grad_norm
        read_norm = devices.download(norm)
        scale = ((norm + 1e-6) / most).clamp(min=1) if most else None
        is_guarded = devices.has_guarded_adamw(self.device)
        if scale is not None and not is_guarded:
            for grad in grads.values():
                grad.div_(scale)
        descend = partial(self._adamw, lr=lr, grad_scale=scale if is_guarded else None)
        self.num_updates += 1
        if is_guarded and not self.on_host:
            self._in_place(grads, partial(descend, found_inf=(~norm.isfinite()).float()))
        elif read_norm().isfinite():
            (self._stream if self.on_host else self._in_place)(grads, descend)
        return read_norm

    def _norm(self, grads: Mapping[str, Tensor]) -> Tensor:
        """Of the whole gradient, so that all ranks clip alike, and skip together."""
        norm = torch.nn.utils.get_total_norm(list(grads.values())).float()
        if self.team.shards.size == 1:
            return norm
        return self.team.shards.sum(norm.to(devices.widest_float(self.device)).square()).sqrt().float()

    def _in_place(self, grads: Mapping[str, Tensor], descend: Callable[..., None]) -> None:
        descend([self.state[name] for name in grads], list(grads.values()))
        rounded = [name for name in grads if name in self._rounded]
        _refresh([self.parameters[name] for name in rounded], [self.state[name].master for name in rounded])

    def _stream(self, grads: Mapping[str, Tensor], descend: Callable[..., None]) -> None:
        """The same step, a chunk of the host's state at a time."""
        names = list(grads)
        states = [self.state[name] for name in names]
        rows = [[state.exp_avg for state in states], [state.exp_avg_sq for state in states]]
        if self._rounded:
            rows.append([state.master for state in states])

        def update(pieces: Sequence[Piece], staged: Sequence[list[Tensor]]) -> None:
            weights = [piece.of(self.parameters[names[piece.number]]) for piece in pieces]
            # AdamW counts a step for each tensor that it is given, and one of ours may come in several pieces.
            steps = torch.stack([states[piece.number].step for piece in pieces]).unbind()
            masters = staged[2] if self._rounded else weights
            parts = list(map(ParameterState, masters, staged[0], staged[1], steps))
            descend(parts, [piece.of(grads[names[piece.number]]) for piece in pieces])
            if self._rounded:
                _refresh(weights, masters)

        stream_through(rows, self.device, update)
        torch._foreach_add_([state.step for state in states], 1)

    def _adamw(self, states: Sequence[ParameterState], grads: list[Tensor], **options: Any) -> None:
        settings = self.settings
        adamw(
            [state.master for state in states],
            grads,
            exp_avgs=[state.exp_avg for state in states],
            exp_avg_sqs=[state.exp_avg_sq for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state.step for state in states],
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            amsgrad=False,
            maximize=False,
            fused=True,
            **options,
        )


def _refresh(weights: Sequence[Tensor], masters: Sequence[Tensor]) -> None:
    """A type at a time, since a bf16 model may keep some weights in fp32.

    On a GPU, torch up to 2.10 writes every tensor in the list as if it had the type of the first.
    """
    for dtype in {weight.dtype for weight in weights}:
        alike = [index for index, weight in enumerate(weights) if weight.dtype == dtype]
        torch._foreach_copy_([weights[index] for index in alike], [masters[index] for index in alike])


def _device_of(parameters: Mapping[str, Tensor]) -> torch.device:
    return next(iter(parameters.values())).device
