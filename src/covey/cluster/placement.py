"""Which node each worker runs on, and holding its device for it."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from covey import devices
from covey.cluster.surroundings import usable_cores
from covey.errors import UserError
from covey.recipe.cluster import ClusterSettings

logger = logging.getLogger(__name__)

RANKS_PER_CORE = 4  # that a private Ray offers at most
_QUIET_SECONDS = 3.0  # a wait that is shorter is not worth a line

Layout = dict[str, list[int]]  # for each pool, each rank's node


@dataclass(frozen=True)
class Reservation:
    group: Any  # Ray's placement group, with a bundle on each node
    resource: str  # "GPU", "NPU" or "CPU", of which a worker takes one
    layout: Layout  # by bundle

    def per_node(self, pool: str) -> int:
        counts = set(Counter(self.layout[pool]).values())
        return counts.pop() if len(counts) == 1 else len(self.layout[pool])

    def sharing(self, bundle: int) -> int:
        return sum(bundles.count(bundle) for bundles in self.layout.values())


def lay_out(settings: ClusterSettings, capacities: Sequence[int]) -> Layout | None:
    """Deal the devices of nodes that have so many each. None if they do not suffice."""
    free, layout = dict(enumerate(capacities)), {}
    for pool, size in settings.pool_sizes.items():
        if pool == "policy" and settings.nodes:
            shares = _evenly(size, settings.nodes, free)
        else:
            shares = _packed_in_runs(size, free, math.lcm(*_splits(settings, pool).values())) or _packed(size, free)
        if shares is None:
            return None
        layout[pool] = [node for node, count in shares.items() for _ in range(count)]
        free = {node: count - shares.get(node, 0) for node, count in free.items()}
    return layout


def _splits(settings: ClusterSettings, pool: str) -> dict[str, int]:
    """By setting, the runs of neighbouring ranks that exchange data in every layer, and so are best on one node."""
    applies = {
        "tensor_parallel": pool == settings.pool_of("sampler"),
        "sequence_parallel": pool not in ("sampler", "judge"),
    }
    return {name: math.gcd(getattr(settings, name), settings.pool_sizes[pool]) for name in applies if applies[name]}


def _packed_in_runs(size: int, free: Mapping[int, int], run: int) -> dict[int, int] | None:
    runs = _packed(size // run, {node: count // run for node, count in free.items()})
    return runs and {node: count * run for node, count in runs.items()}


def _evenly(size: int, num_nodes: int, free: Mapping[int, int]) -> dict[int, int] | None:
    """From the smallest nodes that will do, which leaves the large ones to later pools."""
    share, rest = divmod(size, num_nodes)
    nodes = sorted((node for node in free if free[node] >= share), key=free.__getitem__)[:num_nodes]
    return dict.fromkeys(nodes, share) if len(nodes) == num_nodes and not rest else None


def _packed(size: int, free: Mapping[int, int]) -> dict[int, int] | None:
    shares, wanted = {}, size
    for node in sorted(free, key=free.__getitem__, reverse=True):
        shares[node] = min(free[node], wanted)
        wanted -= shares[node]
        if not wanted:
            return _evenly(size, len(shares), free) or shares
    return None


def private_resources(settings: ClusterSettings, device: str) -> tuple[int, int]:
    """The CPUs and accelerators for a private Ray to offer."""
    size, num_found = sum(settings.pool_sizes.values()), devices.count(device)
    if num_found or device not in ("auto", "cpu"):
        if size > num_found:
            raise UserError(
                f"The run asks for {_request(settings, devices.resource_for(device))}, but found {num_found} on this "
                "node. Ask for fewer, or set RAY_ADDRESS to a Ray cluster that has them."
            )
        return size, num_found
    num_cores = usable_cores()
    if size > RANKS_PER_CORE * num_cores:
        raise UserError(
            f"The run asks for {_request(settings, 'CPU')}, but found no GPU in use and {_several(num_cores, 'core')} "
            f"that it may run on, which can carry {RANKS_PER_CORE * num_cores}. "
            "Ask for fewer, or set RAY_ADDRESS to a Ray cluster that has them."
        )
    if size > num_cores:
        logger.warning(f"{size} CPU ranks share {_several(num_cores, 'core')}, so they will be slow.")
    return size, 0


@contextmanager
def reserved(settings: ClusterSettings, device: str) -> Iterator[Reservation]:
    """All the run's devices or none, so that two runs that wait cannot each hold a half."""
    import ray

    start, reservation, has_told = time.monotonic(), None, False
    try:
        while True:
            nodes = [node for node in ray.nodes() if node["Alive"]]
            resource = _resource(device, nodes)
            capacities = [int(node["Resources"].get(resource, 0)) for node in nodes]
            if reservation is None and (layout := lay_out(settings, capacities)):
                reservation = _reserve(layout, resource)
            if reservation is None:
                time.sleep(0.5)
            elif reservation.group.wait(1):
                break
            waited = time.monotonic() - start
            if waited > settings.start_seconds and (reservation is None or waited > _QUIET_SECONDS):
                raise UserError(_shortage(settings, resource, nodes, are_busy=reservation is not None))
            if not has_told and (reservation is None or waited > _QUIET_SECONDS):
                logger.info(f"Waiting up to {settings.start_seconds:g} s for {_request(settings, resource)}.")
                has_told = True
        for doubt in doubts(settings, device, reservation.resource, reservation.layout):
            logger.warning(doubt)
        yield reservation
    finally:
        if reservation:
            ray.util.remove_placement_group(reservation.group)


def doubts(settings: ClusterSettings, device: str, resource: str, layout: Layout) -> Iterator[str]:
    """Why a run that is placed like this may be far slower than its user expects."""
    if device == "auto" and resource == "CPU":
        yield (
            "No node of this Ray cluster has a GPU, so the run takes CPU ranks. To wait for nodes that have yet to "
            "join, set system.device=cuda, or npu."
        )
    for pool, nodes in layout.items():
        for name, run in _splits(settings, pool).items():
            if any(len(set(nodes[start : start + run])) > 1 for start in range(0, len(nodes), run)):
                counts = ", ".join(map(str, Counter(nodes).values()))
                yield (
                    f"cluster.{name} is {run}, but the nodes of the {pool}'s pool hold {counts} of its devices, so "
                    "every layer will wait for the network. It is faster if it divides each node's count."
                )


def _resource(device: str, nodes: Sequence[Mapping[str, Any]]) -> str:
    if device != "auto":
        return "CPU" if device == "cpu" else devices.resource_for(device)
    return next((name for name in devices.RESOURCES if any(node["Resources"].get(name) for node in nodes)), "CPU")


def _reserve(layout: Layout, resource: str) -> Reservation:
    """The layout gives only the shape. Ray picks nodes that have as much free."""
    import ray

    counts = Counter(node for nodes in layout.values() for node in nodes)
    group = ray.util.placement_group([{resource: count} for count in counts.values()], strategy="STRICT_SPREAD")
    bundles = {node: bundle for bundle, node in enumerate(counts)}
    return Reservation(group, resource, {pool: [bundles[node] for node in nodes] for pool, nodes in layout.items()})


def _shortage(settings: ClusterSettings, resource: str, nodes: Sequence[Mapping[str, Any]], are_busy: bool) -> str:
    import ray

    counts = [(node["NodeManagerHostname"], int(node["Resources"].get(resource, 0))) for node in nodes]
    listing = ", ".join(f"{count} on {name}" for name, count in counts[:16]) + (", ..." if len(counts) > 16 else "")
    found = f"{_several(sum(count for _, count in counts), resource)} on {_several(len(nodes), 'node')} ({listing})"
    if are_busy:
        found += f", of which other work leaves {ray.available_resources().get(resource, 0):g} free"
    return (
        f"The run asks for {_request(settings, resource)}, but after cluster.start_seconds "
        f"({settings.start_seconds:g}) it found {found}. "
        "Ask for fewer, see with `ray status` that every node has joined and is free, or wait for longer."
    )


def _request(settings: ClusterSettings, resource: str) -> str:
    parts = [f"cluster.devices={settings.devices}"]
    parts += [f"cluster.nodes={settings.nodes}"] if settings.nodes else []
    parts += [f"cluster.pools.{role}={size}" for role, size in settings.pools.items()]
    noun = "CPU rank" if resource == "CPU" else resource
    return f"{_several(sum(settings.pool_sizes.values()), noun)} ({', '.join(parts)})"


def _several(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
