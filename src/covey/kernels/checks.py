"""Each kernel, run once on a device at a small size, against its torch version in fp32 on the host."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from covey import devices, pulse
from covey.kernels import layer
from covey.kernels.decode_attention import PAGE_SIZE, LayerCache, Paging, decode_attention
from covey.kernels.joint_heads import join_heads
from covey.kernels.logprobs import token_scores
from covey.kernels.packed_attention import Packing, Segment, packed_attention
from covey.kernels.sampling import BLOCK_SIZE, Controls, sample
from covey.kernels.vocabulary import Vocabulary

MOST_RELATIVE_ERROR = 0.05  # of a whole tensor. Rounding to bf16 gives under 0.01
HEADS, KEY_HEADS, DIM = 4, 2, 64
WIDTH = HEADS * DIM


class _Inputs:
    """The same numbers for any device and type: random, and exact in bf16."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self._randomness = device, dtype, torch.Generator().manual_seed(0)

    def normal(self, *shape: int, spread: float = 1.0) -> Tensor:
        return (spread * torch.randn(shape, generator=self._randomness)).bfloat16().to(self.device, self.dtype)

    def heads(self, num_tokens: int) -> list[Tensor]:
        return [self.normal(num_tokens, count, DIM) for count in (HEADS, KEY_HEADS, KEY_HEADS)]

    def of(self, values: Sequence[object], dtype: torch.dtype | None = None) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)


def _packed_attention(inputs: _Inputs) -> list[Tensor]:
    segments = [Segment(70), Segment(5, prompt=0), Segment(9, prompt=0)]
    states = [each.requires_grad_() for each in inputs.heads(sum(segment.length for segment in segments))]
    output = packed_attention(states[0], states[1], states[2], Packing.of(segments, inputs.device), DIM**-0.5)
    return [output, *torch.autograd.grad(output, states, inputs.normal(*output.shape))]


def _decode_attention(inputs: _Inputs) -> list[Tensor]:
    num_pages, cache = 20, LayerCache(KEY_HEADS, DIM, inputs.dtype, inputs.device)
    cache.resize(num_pages)
    _, keys, values = inputs.heads(num_pages * PAGE_SIZE)
    cache.write(inputs.of(range(len(keys))), keys, values)
    pages = inputs.of([list(range(first, num_pages, 2)) for first in (0, 1)], torch.int32)
    paging = Paging(pages, prompt_lengths=inputs.of([5, 37]), depths=inputs.of([9, 140]))
    query, key, value = inputs.heads(len(pages))
    return [decode_attention(query, key, value, cache, paging, DIM**-0.5)]


def _sampling(inputs: _Inputs) -> list[Tensor]:
    size = 2 * BLOCK_SIZE + 64
    controls = Controls(
        key=inputs.of([1, 2**40, 2**62, 7]),
        temperature=inputs.of([1.0, 0.0, 0.7, 1.0]),
        top_k=inputs.of([0, 0, 2, 0]),
        top_p=inputs.of([1.0, 1.0, 1.0, 0.5]),
    )
    return [*sample(inputs.normal(4, size, spread=2), inputs.of([0, 1, 50, 9000]), controls, Vocabulary(size - 9))]


def _token_scores(inputs: _Inputs) -> list[Tensor]:
    hidden, weight = inputs.normal(8, DIM).requires_grad_(), inputs.normal(512, DIM, spread=0.2).requires_grad_()
    scores = torch.stack(token_scores(hidden, weight, inputs.of(range(0, 480, 60)), Vocabulary(500), 0.9))
    return [*scores, *torch.autograd.grad(scores.sum(), [hidden, weight])]


def _fused_layer(inputs: _Inputs) -> list[Tensor]:
    states, norm, angles = inputs.normal(4, WIDTH), inputs.normal(WIDTH), inputs.normal(4, DIM // 2).repeat(1, 2)
    weights = [inputs.normal(WIDTH, WIDTH, spread=WIDTH**-0.5) for _ in range(3)]
    query, key, value = (each.view(4, HEADS, DIM) for each in layer.project_heads(states, weights, [None] * 3))
    layer.rotate(query, key, angles.cos(), angles.sin(), None, 1e-6)
    parts = layer.project_in_parts(layer.project_gated(states, weights[0], weights[1]), weights[2])
    return [query, key, value, layer.add_and_norm(inputs.normal(4, WIDTH).float(), parts, norm, 1e-6)]


def _joined_heads(inputs: _Inputs) -> list[Tensor]:
    shapes = (2, 3, HEADS, DIM), (2, 5, HEADS, DIM), (2, DIM)
    text, image, norms = states = [inputs.normal(*shape).requires_grad_() for shape in shapes]
    output = join_heads(text, image, norms, inputs.normal(8, DIM).float(), 1e-6)
    return [output, *torch.autograd.grad(output, states, inputs.normal(*output.shape))]


OPERATIONS: dict[str, Callable[[_Inputs], list[Tensor]]] = {
    "attention": _packed_attention,
    "paged attention": _decode_attention,
    "sampling": _sampling,
    "log-probabilities": _token_scores,
    "the fused layer": _fused_layer,
    "joined heads": _joined_heads,
}
# Those that a run uses with no Triton too.
WITHOUT_TRITON = [name for name, operation in OPERATIONS.items() if operation not in (_fused_layer, _joined_heads)]


def compile_at_once(device: torch.device) -> None:
    """With nothing in Triton's cache, most of a check is compiling, which threads can do side by side.

    Their results and errors are dropped. Only `fault` judges, on one thread, so no race can pass for a broken kernel.
    """
    with ThreadPoolExecutor(len(OPERATIONS), "covey-compile") as threads:
        for name in OPERATIONS:
            threads.submit(_run_on, device, name)


def fault(device: torch.device, names: Iterable[str] = OPERATIONS) -> str | None:
    """What is wrong with the first of these that fails."""
    for name in names:
        try:
            found = relative_error(name, device)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton runs a compiler, a linker and a driver, each with its own errors
            return f"{name} failed with {briefly(error)}"
        if not found <= MOST_RELATIVE_ERROR:
            return f"{name} gave wrong results"
        pulse.beat()
    return None


@torch.enable_grad()
def relative_error(name: str, device: torch.device) -> float:
    """Of an operation's worst result, in the version that this process would now run."""
    with devices.withholding(devices.Feature):
        expected = [each.detach() for each in OPERATIONS[name](_Inputs(torch.device("cpu"), torch.float32))]
    return torch.stack(list(map(_distance, _run_on(device, name), expected))).max().item()


def briefly(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _run_on(device: torch.device, name: str) -> list[Tensor]:
    with devices.current(device):
        return [each.detach().cpu() for each in OPERATIONS[name](_Inputs(device, devices.preferred_dtype(device)))]


def _distance(found: Tensor, expected: Tensor) -> Tensor:
    if not expected.is_floating_point():  # tokens, of which any other is as wrong as can be
        return (found != expected).any().float()
    return (found - expected).norm() / expected.norm()
