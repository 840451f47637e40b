"""Attention for the Qwen towers, which pack many images, or windows of them, into one sequence.

Without flash-attn, the library runs each window by itself: tens of thousands of launches in a micro-batch. Windows
have few different sizes, so here all those of one size are a batch.
"""

from collections import defaultdict
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from covey import devices
from covey.text.families import family_of

# A tower hands over its whole sequence, with the windows' bounds, only to an attention that has this word in its name.
NAME = "covey_flash_windows"


class _Buckets(NamedTuple):
    shapes: list[tuple[int, int]]  # each one's number of windows, and their size
    order: Tensor  # the patches, bucket by bucket
    places: Tensor  # of each patch in that order


def batch_windows(model: Any) -> None:
    if family_of(model.config).has_windows:
        # Not through `set_attn_implementation`, which would look for a kernel of that name on the Hub.
        model.config.vision_config._attn_implementation = NAME


def window_attention(query: Tensor, key: Tensor, value: Tensor, bounds: tuple[int, ...], scale: float | None) -> Tensor:
    """Each is [patches, heads, dim]. A patch sees all those between the same two `bounds`."""
    shapes, order, places = _buckets(bounds, query.device)
    parts = (states.index_select(0, order).split([n * size for n, size in shapes]) for states in (query, key, value))
    outputs = []
    for shape, *bucket in zip(shapes, *parts, strict=True):
        query, key, value = (states.unflatten(0, shape).transpose(1, 2) for states in bucket)
        outputs.append(scaled_dot_product_attention(query, key, value, scale=scale).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, places)


@lru_cache(maxsize=4)  # a tower's layers have one or two sets of bounds between them
def _buckets(bounds: tuple[int, ...], device: torch.device) -> _Buckets:
    starts = defaultdict(list)
    for start, end in pairwise(bounds):
        starts[end - start].append(start)
    order = torch.cat([(torch.tensor(each)[:, None] + torch.arange(size)).flatten() for size, each in starts.items()])
    shapes = [(len(each), size) for size, each in starts.items()]
    return _Buckets(shapes, order.to(device), order.argsort().to(device))


def _attention_interface(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    cu_seq_lens_q: Any,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    if not hasattr(cu_seq_lens_q, "covey_bounds"):  # reading it waits for the device, and the layers share it
        cu_seq_lens_q.covey_bounds = tuple(cu_seq_lens_q.tolist())
    with devices.attention_for_changing_shapes():
        return window_attention(query, key, value, cu_seq_lens_q.covey_bounds, scaling)[None], None


transformers.AttentionInterface.register(NAME, _attention_interface)
