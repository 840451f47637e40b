"""Compiles each Triton kernel for each card, with no GPU, and prints the card, the kernel and its shared memory.

It is a script because a process either interprets Triton or compiles it. `--all` adds the unusual case on every card,
and each size of head on gfx942, which has the least shared memory.
"""

import itertools
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from covey import devices
from covey.kernels.triton import decode_attention, joint_heads, logprobs, packed_attention, projections, rows, sampling
from covey.kernels.vocabulary import Vocabulary

# Cards before Hopper take another tuning. It is compiled for sm90 too, so the kernels that both share compile once.
CARDS = {
    "sm90": GPUTarget("cuda", 90, 32),
    "before-sm90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx950": GPUTarget("hip", "gfx950", 64),
}
USUAL, UNUSUAL = (torch.bfloat16, 128, 0, 0.0), (torch.float32, 256, 512, 50.0)  # type, dim, window, softcap
INTEGERS, FLOATS = torch.zeros(9, dtype=torch.int64), torch.zeros(9)


class AbsentCard:
    """Triton's driver."""

    name = "sm90"

    def get_current_device(self):
        return CARDS[self.name].arch  # Triton keeps compiled kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return CARDS[self.name]


class CompileOnly:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            compiled = self.kernel.warmup(*arguments, grid=grid, **options)
            assert compiled.asm["hsaco" if card.name.startswith("gfx") else "cubin"]
            assert compiled.metadata.num_warps * CARDS[card.name].warp_size <= 1024  # threads in a block, on any card
            print(card.name, self.kernel.__name__, compiled.metadata.shared)

        return launch


def heads(dtype, dim, num_tokens=9):
    return torch.zeros(num_tokens, 8, dim, dtype=dtype), torch.zeros(num_tokens, 2, dim, dtype=dtype)


def decode(dtype, dim, window, softcap, num_sequences=9):
    (query, key), pages = heads(dtype, dim, num_sequences), torch.zeros(num_sequences, 90).int()
    decode_attention.decode(query, key, key, INTEGERS, pages, INTEGERS, INTEGERS, 0.1, window, softcap, 16)


def attention(dtype, dim, window, softcap):
    (query, key), table = heads(dtype, dim), torch.zeros(5, 9).int()
    output, logsumexp = packed_attention.forward(query, key, key, table, 0.1, window, softcap)
    packed_attention.backward(query, query, key, key, table, output, logsumexp, 0.1, window, softcap)
    decode(dtype, dim, window, softcap)


def the_rest(dtype, dim, window, softcap):
    decode(dtype, dim, 1, 0.0)  # only to write

    logits, vocabulary = torch.zeros(9, 151_936, dtype=dtype), Vocabulary(151_665, softcap)
    sampling.sample(logits, INTEGERS, INTEGERS, FLOATS, INTEGERS, FLOATS, vocabulary, 2048)
    logprobs.reduce_rows(logits, INTEGERS, vocabulary, 1.0)
    logprobs.differentiate(logits, 0, INTEGERS, FLOATS, vocabulary, 1.0)

    weight, inputs = torch.zeros(1024, 1024, dtype=dtype), torch.zeros(9 if softcap else 200, 1024, dtype=dtype)
    projections.project_three(inputs, [weight] * 3, [None if softcap else weight[0]] * 3)
    rows.gate_in_place(projections.project_gated(inputs, weight, weight), inputs)
    rows.add_and_norm(inputs.float(), projections.project_in_parts(inputs, weight), weight[0], 0.1)
    for norms in (None, (weight, weight)):
        rows.rotate(*heads(dtype, dim), weight, weight, norms, 0.1)

    states, turns = torch.zeros(1, 9, 24, dim, dtype=dtype), torch.zeros(18, dim)
    joint_heads.backward(joint_heads.forward(states, states, weight, turns, 0.1), states, states, weight, turns, 0.1)


triton.runtime.driver.set_active(card := AbsentCard())
devices.num_processors = lambda _: 132
devices.is_hopper_class = lambda _: card.name == "sm90"
devices.can_choose_pointers = lambda _: not card.name.startswith("gfx")
for module in (decode_attention, joint_heads, logprobs, packed_attention, projections, rows, sampling):
    for name in [name for name in vars(module) if name.endswith("_kernel")]:
        setattr(module, name, CompileOnly(getattr(module, name)))

for card.name in CARDS:
    for case in (USUAL, UNUSUAL) if "--all" in sys.argv or card.name == "before-sm90" else (USUAL,):
        attention(*case)
        the_rest(*case)
    if "--all" in sys.argv and card.name == "gfx942":
        for dtype, dim in itertools.product((torch.bfloat16, torch.float32), (64, 128, 256)):
            attention(dtype, dim, 0, 0.0)
            decode(dtype, dim, 0, 0.0, num_sequences=200)
