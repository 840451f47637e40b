"""Trying Triton, the compiler and graphs once, before a run is planned, and doing without those that fail."""

import logging
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from covey import devices, pulse
from covey.devices import Feature
from covey.errors import UserError
from covey.kernels import checks
from covey.recipe import Recipe

logger = logging.getLogger(__name__)

Failures = Mapping[Feature, str]  # with the reason for each

_INSTEAD = {
    Feature.TRITON: "Triton does not work here, so torch's slower kernels run, with no compiling and no graphs",
    Feature.COMPILATION: "torch.compile does not work here, so layers run uncompiled, more slowly",
    Feature.GRAPHS: "Graphs do not work here, so decoding runs without them, more slowly",
}


def settle(recipe: Recipe, device: torch.device) -> None:
    """For a run in one process. In a run of many, each adopts what any has found."""
    failures = run(device, wanted_by(recipe))
    insist(recipe, failures)
    adopt(device, failures)


def insist(recipe: Recipe, failures: Failures) -> None:
    """A default gives way to something slower. What the recipe names does not."""
    has_text = recipe.serves_judge or not recipe.is_diffusion
    if has_text and recipe.system.path == "fast" and Feature.TRITON in failures:
        raise UserError(
            "system.path is fast, but its Triton kernels do not work here: "
            f"{failures[Feature.TRITON].removesuffix('.')}. Set system.path=auto, for the same path on torch's slower "
            "kernels, or system.path=plain, for Transformers' own attention. `covey doctor` may have a fix."
        )


def wanted_by(recipe: Recipe) -> set[Feature]:
    system = recipe.system
    has_text, is_fast = recipe.serves_judge or not recipe.is_diffusion, system.path != "plain"
    wishes = {
        Feature.TRITON: True,
        Feature.COMPILATION: system.compile and (is_fast or recipe.is_diffusion),
        Feature.GRAPHS: system.graphs and is_fast and has_text and not recipe.is_supervised,
    }
    return {feature for feature, is_wanted in wishes.items() if is_wanted}


def run(device: torch.device, wanted: Collection[Feature] = tuple(Feature)) -> Failures:
    """Try those that this kind of device should have. If Triton fails, so would the others."""
    tried = [feature for feature in wanted if devices.offers(feature, device)]
    with devices.withholding(()), devices.current(device):
        if Feature.TRITON in tried and (reason := _triton_fault(device)):
            _require_torch_kernels(device)
            return {Feature.TRITON: reason}
        if Feature.TRITON in wanted and Feature.TRITON not in tried:
            _require_torch_kernels(device)
        trials = {Feature.COMPILATION: _compiled, Feature.GRAPHS: _replayed}
        reasons = {feature: _fault(trial, device) for feature, trial in trials.items() if feature in tried}
    return {feature: reason for feature, reason in reasons.items() if reason}


def adopt(device: torch.device, failures: Failures) -> None:
    """Do without these in this process, and say so."""
    devices.withhold(failures)
    for feature in [Feature.TRITON] if Feature.TRITON in failures else failures:
        logger.warning(f"{_INSTEAD[feature]}: {failures[feature].removesuffix('.')}. `covey doctor` may have a fix.")
    if devices.is_accelerator(device) and not devices.offers(Feature.TRITON, device):
        logger.info("This device runs torch's own kernels, with no compiling or graphs, and offloads without pinning.")


def _triton_fault(device: torch.device) -> str | None:
    if not devices.runs_triton(device):
        return "the triton package is not installed"
    if devices.is_accelerator(device):  # the interpreter compiles nothing, and allows one thread
        checks.compile_at_once(device)
    return checks.fault(device)


def _require_torch_kernels(device: torch.device) -> None:
    """There is nothing behind them to fall back on."""
    if not devices.is_accelerator(device):
        return
    with devices.withholding(Feature):
        reason = checks.fault(device, checks.WITHOUT_TRITON)
    if reason:
        raise UserError(
            f"covey cannot train on this {devices.describe(device)}, even with torch's own kernels: "
            f"{reason.removesuffix('.')}. `covey doctor` checks the versions of torch and of what it runs on."
        )


def _fault(trial: Callable[[Tensor], Tensor], device: torch.device) -> str | None:
    """A trial gives `_centred` of its argument."""
    values = torch.arange(64.0)
    try:
        with torch.no_grad():
            found = trial(values.to(device, copy=True)).cpu()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers each have their own
        return checks.briefly(error)
    pulse.beat()
    return None if torch.allclose(found, _centred(values), atol=1e-3) else "a trial gave wrong results"


def _centred(values: Tensor) -> Tensor:
    return values - values.mean()


def _compiled(values: Tensor) -> Tensor:
    return torch.compile(_centred, dynamic=True)(values)


def _replayed(values: Tensor) -> Tensor:
    inputs, outputs = torch.zeros_like(values), torch.zeros_like(values)

    def step() -> None:
        outputs.copy_(_centred(inputs))

    replay = devices.Recorder().record(step)
    inputs.copy_(values)
    replay()
    return outputs.cpu()  # while the graph is still alive
