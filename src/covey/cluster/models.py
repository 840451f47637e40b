"""Building a run's models on its workers, and the stand-ins that the controller calls."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from covey.cluster.learners import FILE_SECONDS, RemoteAnnotator, RemoteLearner, RemotePolicy
from covey.cluster.sampler import RemoteSampler
from covey.cluster.transfer import Transfer
from covey.cluster.worker import Host
from covey.cluster.workers import Worker, Workers
from covey.devices import Feature
from covey.errors import UserError
from covey.protocols import Models
from covey.ranks import Place
from covey.recipe import Recipe
from covey.training import trials

_ROLES = ("sampler", "policy", "reference", "critic", "teachers")


def settle_on(workers: Workers, recipe: Recipe) -> None:
    """Every worker tries its device, and all do without what fails on any, so that every role takes the same path."""
    found = workers.call(workers.everyone, _try, trials.wanted_by(recipe), phase="the start", patience=FILE_SECONDS)
    failures = {feature: reason for each in reversed(found) for feature, reason in each.items()}
    trials.insist(recipe, failures)
    workers.call(workers.everyone, _adopt, failures, phase="the start")


def build_on(workers: Workers, build: Callable[[Place], Models[Any]]) -> Models[Any]:
    """Every worker runs `build`, which must pickle, and gives the models of its own pool."""
    everyone = workers.everyone
    built = workers.call(everyone, _build, build, phase="loading the models", patience=FILE_SECONDS)
    found = dict(zip(everyone, built, strict=True))
    holders = ([one for one in everyone if role in found[one][0]] for role in _ROLES)
    samplers, policy, reference, critic, teachers = holders
    return Models(
        RemoteSampler(workers, samplers, found[samplers[0]][1], Transfer(workers, policy, samplers))
        if samplers
        else None,
        RemotePolicy(workers, policy, "policy"),
        RemoteAnnotator(workers, reference, "reference") if reference else None,
        RemoteLearner(workers, critic, "critic") if critic else None,
        teachers=RemoteAnnotator(workers, teachers, "teachers") if teachers else None,
    )


def check_shared(workers: Workers, folder: Path) -> None:
    """Each learner's rank writes its own part of a checkpoint. Another folder with the same name would hide that."""
    members: list[Worker] = [*workers.pools["policy"], *workers.pools.get("critic", ())]
    with tempfile.NamedTemporaryFile(dir=folder.absolute(), prefix=".shared-") as token:
        seen = workers.call(members, _sees, Path(token.name), phase="the start")
    if nodes := sorted({member.node for member, sees in zip(members, seen, strict=True) if not sees}):
        raise UserError(
            f"The run folder {folder.absolute()} is not shared with {', '.join(nodes)}, so a checkpoint would be left "
            "in pieces. Set run.dir to a folder that every node mounts at the same path."
        )


def _try(host: Host, wanted: set[Feature]) -> trials.Failures:
    return trials.run(host.place.device, wanted)


def _adopt(host: Host, failures: trials.Failures) -> None:
    trials.adopt(host.place.device, failures)


def _build(host: Host, build: Callable[[Place], Models[Any]]) -> tuple[list[str], int]:
    models = build(host.place)
    host.held = {role: model for role in _ROLES if (model := getattr(models, role))}
    return list(host.held), models.replica_size


def _sees(_: Host, path: Path) -> bool:
    return path.exists()
