"""Sizing the work to the memory that is there. It changes the speed, and never the result.

What lives on the host is decided before any weight is loaded. The passes are sized afterwards, to what is left.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from covey import devices
from covey.errors import UserError
from covey.ranks import Place
from covey.recipe import Recipe
from covey.recipe.cluster import ClusterSettings
from covey.recipe.system import SystemSettings
from covey.recipe.training import OptimizerSettings

GIB = 2**30
WORKSPACE_BYTES = GIB  # chunks of logits or of the optimiser's state, and the libraries' scratch space
HOST_WORKSPACE_BYTES = 2 * GIB  # samples, and the processes that compile and score
USABLE_SHARE = 0.85  # the rest is left for fragmentation
# Larger micro-batches are no faster.
MOST_TOKENS_ON_ACCELERATOR, MOST_TOKENS_ON_CPU = 65_536, 4096
# Each micro-batch adds a whole gradient to the sums. With fewer tokens, that costs about as much as recomputing does.
BUSY_TOKENS = 2048
BUSY_SHARDED_TOKENS = 4096  # with fewer, the arithmetic no longer hides the gathering of weights and gradients
MOST_RESIDENT_SHARE = 0.5  # of a device's memory. A model that needs more in one node's shards is spread over all
AMPLE_TOKENS = 16_384  # only a micro-batch this large has memory to spare, for its logits or for gathered weights


def gathered_bytes(num_in_layer: int, num_outside_layers: int, is_trained: bool) -> int:
    """The most that FSDP2 holds whole in a pass. It gathers a weight in 2 bytes, and sends its gradient off in 4."""
    if not is_trained:  # and one more layer is on its way
        return 2 * (3 * num_in_layer + 2 * num_outside_layers)
    # Two layers are gathered, one has its gradient, and two gradients are leaving. The head's waits, and leaves last.
    return max((2 * 2 + 2 + 2 * 4) * num_in_layer + (2 + 2) * num_outside_layers, (2 + 2 + 4) * num_outside_layers)


@dataclass(frozen=True)
class Footprint:
    """What decides a model's use of memory."""

    num_parameters: int
    bytes_per_token: int  # of activations kept for the backward pass
    bytes_per_recomputed_token: int  # with every layer recomputed
    num_frozen: int = 0  # of the parameters
    num_layers: int = 1
    bytes_per_scored_token: int = 1  # in a pass with no gradients
    logit_bytes_per_token: int = 0  # 0 if it cannot keep its logits
    largest_trained: int = 0  # the number of elements in one tensor
    gradient_bytes: int = 0  # the most that a backward pass holds on their way to the sums
    widest: int = 1  # of a token's activations
    num_outside_layers: int = 0  # of the parameters: the embeddings and the head
    busy_tokens: int = BUSY_TOKENS

    @property
    def num_trained(self) -> int:
        return self.num_parameters - self.num_frozen

    def sharded(self, num_shards: int) -> Self:
        """On one device."""
        layer = (self.num_parameters - self.num_outside_layers) // self.num_layers
        is_trained = self.num_trained > self.num_frozen  # an adapter is too small to count
        return replace(
            self,
            num_parameters=-(-self.num_parameters // num_shards),
            num_frozen=self.num_frozen // num_shards,
            gradient_bytes=gathered_bytes(layer, self.num_outside_layers, is_trained),
            busy_tokens=BUSY_SHARDED_TOKENS if num_shards > 1 else self.busy_tokens,
        )

    def activation_bytes(self, num_tokens: int, num_recomputed: int) -> int:
        saving = (self.bytes_per_token - self.bytes_per_recomputed_token) * num_recomputed // self.num_layers
        return num_tokens * (self.bytes_per_token - saving)


class Placement(NamedTuple):
    """What lives on the host."""

    optimizer: bool = False
    reference: bool = False

    def describe(self) -> str:
        names = [name for name, away in zip(("optimiser's state", "reference policy"), self, strict=True) if away]
        return " and ".join(f"the {name}" for name in names)


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    num_recomputed: int  # layers
    scoring_tokens: int  # in a pass with no gradients
    keeps_logits: bool = False
    keeps_whole: bool = False  # a sharded model's weights, from when they are gathered until they are updated

    def describe(self, num_layers: int) -> str:
        recompute = f", with {self.num_recomputed} of {num_layers} layers recomputed" if self.num_recomputed else ""
        logits = ", with their logits kept" if self.keeps_logits else ""
        sizes = (
            f"up to {self.micro_batch_tokens:,} tokens{recompute}{logits}; {self.scoring_tokens:,} without gradients"
        )
        return sizes + ". The weights are gathered once for each update" * self.keeps_whole


def choose_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    return devices.preferred_dtype(device) if recipe.system.dtype == "auto" else getattr(torch, recipe.system.dtype)


def possible_dtypes(recipe: Recipe) -> list[torch.dtype]:
    """What the run may compute in, on a device that is not known yet."""
    return [torch.bfloat16, torch.float32] if recipe.system.dtype == "auto" else [getattr(torch, recipe.system.dtype)]


def free_for(place: Place) -> int:
    """Ranks on a CPU share the host's memory."""
    return devices.free_memory(place.device) // (1 if devices.is_accelerator(place.device) else place.sharing_host)


def choose_shards(settings: ClusterSettings, place: Place, resident_bytes: Callable[[int], int]) -> int:
    """Within a node, if that leaves room: only gradients then cross the network. Every rank of the pool calls it."""
    if settings.shards:
        return math.gcd(settings.shards, place.ranks.size)
    fits = resident_bytes(place.pool_per_node) <= MOST_RESIDENT_SHARE * free_for(place)
    return place.ranks.size if place.ranks.any(not fits) else place.pool_per_node


def sum_bytes(footprint: Footprint, settings: OptimizerSettings, dtype: torch.dtype) -> int:
    """The gradients' sums."""
    return footprint.num_trained * (4 if settings.master_weights else dtype.itemsize)


def _state_bytes(footprint: Footprint, settings: OptimizerSettings, dtype: torch.dtype) -> int:
    """Two moments, and the master weights if there are any."""
    return sum_bytes(footprint, settings, dtype) * (3 if settings.master_weights and dtype != torch.float32 else 2)


def _learners(policy: Footprint, critic: Footprint | None, recipe: Recipe) -> list[tuple[Footprint, OptimizerSettings]]:
    return [(policy, recipe.optimizer), *([(critic, recipe.critic_optimizer)] if critic else [])]


def resident_bytes(
    policy: Footprint, critic: Footprint | None, recipe: Recipe, dtype: torch.dtype, num_in_reference: int | None = None
) -> int:
    """The models, their optimisers' state, and the sums of the one that is being updated.

    Unless it has weights of its own, the reference shares whatever the policy does not train.
    """
    learners = _learners(policy, critic, recipe)
    if num_in_reference is None:
        num_in_reference = recipe.has_reference * policy.num_trained
    num_weights = sum(footprint.num_parameters for footprint, _ in learners) + num_in_reference
    state = sum(_state_bytes(*learner, dtype) for learner in learners)
    return num_weights * dtype.itemsize + state + max(sum_bytes(*learner, dtype) for learner in learners)


@dataclass(frozen=True)
class Workload:
    """A text run, as far as memory goes."""

    policy: Footprint
    critic: Footprint | None
    recipe: Recipe
    dtype: torch.dtype
    longest_sequence: int
    # On a worker, these two have weights of their own.
    num_in_reference: int | None = None
    sampler_bytes: int = 0
    num_in_teachers: tuple[int, ...] = ()  # each one's parameters. They are parked with the reference

    def sharded(self, num_shards: int) -> Self:
        return replace(
            self,
            policy=self.policy.sharded(num_shards),
            critic=self.critic and self.critic.sharded(num_shards),
            num_in_reference=(self.num_in_reference or 0) // num_shards,
            num_in_teachers=tuple(count // num_shards for count in self.num_in_teachers),
        )

    @property
    def footprints(self) -> list[Footprint]:
        return [self.policy, *filter(None, [self.critic])]

    @property
    def resident_bytes(self) -> int:
        models = resident_bytes(self.policy, self.critic, self.recipe, self.dtype, self.num_in_reference)
        return models + self.sampler_bytes + sum(self.num_in_teachers) * self.dtype.itemsize

    @property
    def parked_bytes(self) -> int:
        """Of the reference and the teachers, as far as they can be kept on the host."""
        is_a_copy = self.recipe.has_reference and not self.recipe.lora.enabled
        count = is_a_copy * self.policy.num_trained if self.num_in_reference is None else self.num_in_reference
        return (count + sum(self.num_in_teachers)) * self.dtype.itemsize

    def placements(self) -> list[Placement]:
        """Those that the settings allow, the fastest first. Beside a streamed optimiser, parking costs little."""
        settings = self.recipe.system
        reference = settings.offload_reference if self.parked_bytes else False
        every = [Placement(False, False), Placement(False, True), Placement(True, True), Placement(True, False)]
        return [
            p for p in every if settings.offload_optimizer in (None, p.optimizer) and reference in (None, p.reference)
        ]

    def offloaded_bytes(self, placement: Placement) -> int:
        state = sum(_state_bytes(*learner, self.dtype) for learner in _learners(self.policy, self.critic, self.recipe))
        return placement.optimizer * state + placement.reference * self.parked_bytes

    def host_bytes(self, placement: Placement) -> int:
        """With room for a save, which holds its largest tensor three times over."""
        saving = 3 * 4 * max(footprint.largest_trained for footprint in self.footprints)
        return any(placement) * (self.offloaded_bytes(placement) + saving + HOST_WORKSPACE_BYTES)

    def least_device_bytes(self, placement: Placement) -> int:
        """For one sequence at a time, with every layer recomputed."""
        staying = self.resident_bytes - self.offloaded_bytes(placement)
        passing = max(
            f.gradient_bytes + f.activation_bytes(self.longest_sequence, f.num_layers) for f in self.footprints
        )
        loading = max(f.num_parameters * self.dtype.itemsize + 4 * f.num_trained for f in self.footprints)  # for parity
        visiting = placement.reference * max(self.num_in_teachers, default=0) * self.dtype.itemsize  # one at a time
        return max(staying + max(passing, visiting), loading) + WORKSPACE_BYTES


def place(work: Workload, device: torch.device, free_bytes: int, free_host_bytes: int) -> Placement:
    """Offload what it takes to train without recomputing. If nothing does that, offload what it takes to train."""
    settings, allowed = work.recipe.system, work.placements()
    if not devices.is_accelerator(device):  # the host's memory is the device's, so offloading gains nothing
        if (needed := work.least_device_bytes(Placement())) > free_bytes:
            raise _too_little(work, needed, free_bytes, "memory")
        return min(allowed)
    on_device = [placement for placement in allowed if work.least_device_bytes(placement) <= free_bytes]
    if not on_device:
        raise _too_little(work, min(map(work.least_device_bytes, allowed)), free_bytes, "the GPU's memory")
    possible = [placement for placement in on_device if work.host_bytes(placement) <= free_host_bytes]
    if not possible:
        least = min(on_device, key=work.host_bytes)
        raise _too_little(work, work.host_bytes(least), free_host_bytes, f"host memory for {least.describe()}")

    def keeps_busy(placement: Placement, recomputes: bool) -> bool:
        free = free_bytes - work.resident_bytes + work.offloaded_bytes(placement)
        tokens = _wanted_tokens(work.policy, settings, device, work.longest_sequence)
        return all(f.activation_bytes(tokens, recomputes * f.num_layers) <= _usable(f, free) for f in work.footprints)

    ways = (False, True) if settings.recompute is None else (settings.recompute,)
    busy = (placement for recomputes in ways for placement in possible if keeps_busy(placement, recomputes))
    return next(busy, max(possible, key=work.offloaded_bytes))


def _too_little(work: Workload, needed: int, free: int, of_what: str) -> UserError:
    settings = work.recipe.system
    fixed = [
        f"system.{name}" for name in ("offload_optimizer", "offload_reference") if getattr(settings, name) is not None
    ]
    return UserError(
        f"Training this model needs at least {needed / GIB:.1f} GiB of {of_what}, but only {free / GIB:.1f} GiB is "
        "free. Use more devices, a smaller model or shorter responses"
        + (f", or leave {' and '.join(fixed)} unset" if fixed else "")
        + ("." if work.recipe.lora.enabled else ", or train an adapter with lora.rank=32.")
    )


def plan_memory(
    footprint: Footprint, settings: SystemSettings, device: torch.device, free_bytes: int, longest_sequence: int
) -> MemoryPlan:
    """`free_bytes` is what an update has for its passes, with its sums in place and the sampler's cache released."""
    usable, on_accelerator = _usable(footprint, free_bytes), devices.is_accelerator(device)
    wanted, num_layers = _wanted_tokens(footprint, settings, device, longest_sequence), footprint.num_layers
    counts = range(num_layers + 1) if settings.recompute is None else [num_layers * settings.recompute]
    num_recomputed = next((n for n in counts if footprint.activation_bytes(wanted, n) <= usable), counts[-1])

    per_token, logits = footprint.activation_bytes(1, num_recomputed), footprint.logit_bytes_per_token
    has_room = max(wanted, AMPLE_TOKENS) * (per_token + logits) <= usable
    # Triton works on the table in place. Torch would make several copies of it, in fp32.
    keeps_logits = bool(logits) and on_accelerator and devices.runs_triton(device) and has_room and not num_recomputed
    # Past 2**31 elements in a tensor, a compiled layer needs another version, with wider indices.
    most = min(MOST_TOKENS_ON_ACCELERATOR if on_accelerator else MOST_TOKENS_ON_CPU, (2**31 - 1) // footprint.widest)

    def fitting(bytes_per_token: int) -> int:
        return settings.micro_batch_tokens or max(longest_sequence, min(usable // bytes_per_token, most))

    micro_batch_tokens = fitting(per_token + keeps_logits * logits)
    return MemoryPlan(micro_batch_tokens, num_recomputed, fitting(footprint.bytes_per_scored_token), keeps_logits)


def plan_sharded(
    footprint: Footprint,
    settings: SystemSettings,
    device: torch.device,
    free_bytes: int,
    longest_sequence: int,
    whole_bytes: int,
) -> MemoryPlan:
    """Spare memory keeps the gathered weights, which halves a micro-batch's traffic.

    Not if the user has sized the passes: whoever lowers a setting after running out of memory must get less use of it.
    """
    plan = plan_memory(footprint, settings, device, free_bytes, longest_sequence)
    if settings.recompute or settings.micro_batch_tokens:
        return plan
    beside = plan_memory(footprint, settings, device, free_bytes - whole_bytes, longest_sequence)
    num_tokens = max(longest_sequence, min(plan.micro_batch_tokens, AMPLE_TOKENS))
    has_room = footprint.activation_bytes(num_tokens, 0) <= _usable(footprint, free_bytes - whole_bytes)
    return replace(beside, keeps_whole=True) if has_room and beside.keeps_logits == plan.keeps_logits else plan


def _usable(footprint: Footprint, free_bytes: int) -> int:
    return max(0, int(free_bytes * USABLE_SHARE) - WORKSPACE_BYTES - footprint.gradient_bytes)


def _wanted_tokens(footprint: Footprint, settings: SystemSettings, device: torch.device, longest_sequence: int) -> int:
    """The least that a micro-batch should hold."""
    return max(longest_sequence, settings.micro_batch_tokens or footprint.busy_tokens * devices.is_accelerator(device))
