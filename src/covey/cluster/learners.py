"""Stand-ins for the roles that are sharded over a pool. Every rank gets the same call, and the first one answers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from safetensors import SafetensorError
from torch import Tensor

from covey.cluster.worker import Host
from covey.cluster.workers import Worker, Workers
from covey.stats import Metrics
from covey.types import Columns, Group, State, T, Weights

FILE_SECONDS = 3600.0  # for which reading or writing a model may be quiet


class RemoteAnnotator(Generic[T]):
    def __init__(self, workers: Workers, members: Sequence[Worker], role: str) -> None:
        self.workers, self.members, self._role = workers, members, role

    def annotate(self, groups: Sequence[Group[T]]) -> list[Group[T]]:
        additions = self._call(_annotate, groups, doing="pass")[0]
        pairs = zip(groups, additions, strict=True)
        return [group.with_columns(columns).with_metrics(metrics) for group, (columns, metrics) in pairs]

    def _call(self, function: Any, *arguments: Any, doing: str, **options: Any) -> list[Any]:
        phase = f"the {self._role.removesuffix('s')}'s {doing}"
        return self.workers.call(self.members, function, self._role, *arguments, phase=phase, **options)


class RemoteLearner(RemoteAnnotator[T]):
    """What a stopped run needs goes by the lane that saves, since the other may be left in the middle of a pass."""

    @property
    def num_updates(self) -> int:
        return self._call(_num_updates, doing="bookkeeping", lane="save")[0]

    def update(self, minibatches: Sequence[Sequence[Group[T]]], step: int) -> Metrics:
        return self._call(_invoke, "update", minibatches, step, doing="update")[0]

    def state(self) -> State:
        """Its tensors stay where they are."""
        return self._call(_small_state, doing="bookkeeping", lane="save")[0]

    def restore(self, values: Mapping[str, Any]) -> None:
        self._call(_invoke, "restore", values, doing="loading")

    def is_finite(self) -> bool:
        return all(self._call(_invoke, "is_finite", doing="saving", lane="save"))

    def save(self, folder: Path) -> None:
        self._write("save", folder)

    def load(self, folder: Path) -> None:
        self._call(_invoke, "load", folder.absolute(), doing="loading", patience=FILE_SECONDS)

    def _write(self, method: str, folder: Path) -> None:
        problems = self._call(
            _try_writing, method, folder.absolute(), doing="saving", lane="save", patience=FILE_SECONDS
        )
        for member, problem in zip(self.members, problems, strict=True):
            if problem:
                raise OSError(f"{problem}, on {member}")


class RemotePolicy(RemoteLearner[T]):
    def weights(self) -> Weights:
        return Weights(self._call(_version, doing="bookkeeping", lane="save")[0], OnWorkers(self))

    def export(self, folder: Path) -> None:
        self._write("export", folder)

    def fetch_weights(self) -> list[tuple[str, Tensor]]:
        return self._call(_weights_on_host, doing="weights", patience=FILE_SECONDS)[0]


@dataclass(frozen=True)
class OnWorkers:
    """A policy's tensors. A sampler on workers takes them from there, and they never come to the controller."""

    policy: RemotePolicy[Any]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self.policy.fetch_weights())


# The rest runs on the workers.


def _invoke(host: Host, role: str, method: str, *arguments: Any) -> Any:
    return getattr(host.held[role], method)(*arguments)


def _try_writing(host: Host, role: str, method: str, folder: Path) -> str | None:
    """A full disk is no fault of a worker's, and must not end them: they hold the only copy of the weights."""
    try:
        _invoke(host, role, method, folder)
    except (OSError, SafetensorError) as error:
        return str(error)
    return None


def _num_updates(host: Host, role: str) -> int:
    return host.held[role].num_updates


def _annotate(host: Host, role: str, groups: Sequence[Group[T]]) -> list[tuple[Columns, Metrics]] | None:
    """Only what is new goes back."""
    pairs = zip(groups, host.held[role].annotate(groups), strict=True)
    if host.place.ranks.index:
        return None
    return [
        ({name: values for name, values in new.columns.items() if values is not old.columns.get(name)}, new.metrics)
        for old, new in pairs
    ]


def _small_state(host: Host, role: str) -> State:
    state = host.held[role].state()
    return State(state.values, origin=state.origin)


def _version(host: Host, role: str) -> int:
    return host.held[role].weights().version


def _weights_on_host(host: Host, role: str) -> list[tuple[str, Tensor]]:
    is_first = host.place.ranks.index == 0
    return [(name, tensor.cpu()) for name, tensor in host.held[role].weights().tensors if is_first]
