"""Samplers on workers that hold no policy. Each reads its own weights."""

from collections.abc import Callable
from typing import Any

from covey.cluster.learners import FILE_SECONDS
from covey.cluster.sampler import RemoteSampler
from covey.cluster.transfer import Transfer
from covey.cluster.worker import Host
from covey.cluster.workers import Workers
from covey.protocols import Models, Sampler
from covey.ranks import Place


def samplers_on(workers: Workers, build: Callable[[Place], Models[Any]]) -> Sampler[Any]:
    """Every worker of the main pool runs `build`, which must pickle."""
    members = workers.pools["policy"]
    replica_size = workers.call(members, _build, build, phase="loading the models", patience=FILE_SECONDS)[0]
    return RemoteSampler(workers, members, replica_size, Transfer(workers, members, members))


def _build(host: Host, build: Callable[[Place], Models[Any]]) -> int:
    models = build(host.place)
    host.held = {"sampler": models.sampler}
    return models.replica_size
