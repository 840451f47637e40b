"""Each kernel, in torch and in Triton, against a dense calculation in float64 that shares no code with it."""

import itertools
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from covey import devices
from covey.kernels import layer, logprobs
from covey.kernels.decode_attention import PAGE_SIZE, LayerCache, Paging, decode_attention
from covey.kernels.joint_heads import join_heads
from covey.kernels.packed_attention import Packing, Segment, packed_attention
from covey.kernels.sampling import Controls, sample, torch_sample
from covey.kernels.vocabulary import Vocabulary

# The interpreter's bf16 matrix product is wrong, so bf16 is left to a real GPU.
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
ATTENTION_CASES = [  # heads, key heads, dim, window, softcap
    (4, 2, 16, 0, 0.0),
    (3, 1, 24, 7, 0.0),
    (2, 2, 32, 45, 2.0),
    pytest.param(14, 2, 64, 0, 0.0, marks=pytest.mark.gpu),
    pytest.param(8, 2, 128, 0, 0.0, marks=pytest.mark.gpu),
    pytest.param(4, 2, 256, 45, 5.0, marks=pytest.mark.gpu),
]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_near(actual, expected, dtype):
    error = (actual.cpu().double() - expected).norm() / expected.norm()
    assert error < (1e-5 if dtype == torch.float32 else 2e-2)


def dense_attention(query, key, value, scale, window, softcap):
    """Causal attention over one sequence, each argument [tokens, heads, dim]."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    visible = torch.ones(len(query), len(query)).tril().triu(1 - window if window else -len(query)).bool()
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "key_heads", "dim", "window", "softcap"), ATTENTION_CASES)
def test_packed_attention_equals_each_sequence_alone(kernel_device, dtype, heads, key_heads, dim, window, softcap):
    segments = [Segment(70), Segment(3, 0), Segment(66, 0), Segment(1, 0), Segment(5), Segment(1), Segment(40, 5)]
    if kernel_device.type == "cuda":  # whose tiles are larger
        segments += [Segment(200), Segment(340, 7), Segment(30, 7)]
    lengths = [segment.length for segment in segments]
    inputs = [torch.randn(sum(lengths), count, dim).to(dtype) for count in (heads, key_heads, key_heads)]
    grad_output = torch.randn_like(inputs[0])

    exact = [x.double().requires_grad_() for x in inputs]
    spans = torch.arange(sum(lengths)).split(lengths)
    parts = []
    for segment, span in zip(segments, spans, strict=True):
        whole = span if segment.prompt is None else torch.cat([spans[segment.prompt], span])
        parts.append(dense_attention(*(x[whole] for x in exact), dim**-0.5, window, softcap)[-len(span) :])
    expected = torch.cat(parts)
    expected.backward(grad_output.double())

    ours = [x.to(kernel_device).requires_grad_() for x in inputs]
    output = packed_attention(*ours, Packing.of(segments, kernel_device), dim**-0.5, window, softcap)
    output.backward(grad_output.to(kernel_device))

    assert_near(output, expected, dtype)
    for actual, wanted in zip(ours, exact, strict=True):
        assert_near(actual.grad, wanted.grad, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "key_heads", "dim", "window", "softcap"), ATTENTION_CASES)
@pytest.mark.parametrize("num_processors", [1, 100], ids=["whole", "spans"])
def test_decode_attention_reads_and_extends_scattered_pages(
    kernel_device, monkeypatch, num_processors, dtype, heads, key_heads, dim, window, softcap
):
    monkeypatch.setattr(devices, "num_processors", lambda _: num_processors)
    prompt_lengths, depths = [5, 16, 37, 1], [5, 31, 190, 16]
    pages = torch.randperm(4 * 14).view(4, 14)
    cache = LayerCache(key_heads, dim, dtype, kernel_device)
    cache.resize(pages.numel())
    sequences = [[torch.randn(depth + 2, n, dim).to(dtype) for n in (heads, key_heads, key_heads)] for depth in depths]
    for (_, key, value), own_pages, prompt_length, depth in zip(sequences, pages, prompt_lengths, depths, strict=True):
        slots = (own_pages[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()
        fresh_page = -(-prompt_length // PAGE_SIZE) * PAGE_SIZE
        slots = torch.cat([slots[:prompt_length], slots[fresh_page:]])[:depth]
        cache.write(*(x.to(kernel_device) for x in (slots, key[:depth], value[:depth])))

    expected = [dense_attention(*(x.double() for x in sequence), 0.3, window, softcap) for sequence in sequences]
    for step in range(2):  # the second step reads what the first wrote
        tables = (pages.int(), torch.tensor(prompt_lengths), torch.tensor(depths) + step)
        paging = Paging(*(x.to(kernel_device) for x in tables))
        new = [torch.stack([sequence[i][step - 2] for sequence in sequences]).to(kernel_device) for i in range(3)]
        output = decode_attention(*new, cache, paging, 0.3, window, softcap)
        assert_near(output, torch.stack([x[step - 2] for x in expected]), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("num_text", "heads", "dim"), [(1, 3, 12), (4, 2, 16), (2, 24, 128)])
def test_joined_heads_equal_a_norm_and_a_complex_product(kernel_device, dtype, num_text, heads, dim):
    inputs = [torch.randn(size).to(dtype) for size in ((2, num_text, heads, dim), (2, 3, heads, dim), (2, dim))]
    turns = torch.polar(torch.ones(()), 6 * torch.rand(num_text + 3, dim // 2))
    grad_output = torch.randn(2, num_text + 3, heads, dim).to(dtype)

    *streams, norms = exact = [x.double().requires_grad_() for x in inputs]
    normed = [x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * w for x, w in zip(streams, norms, strict=True)]
    pairs = torch.view_as_complex(torch.cat(normed, 1).unflatten(-1, (-1, 2)))
    expected = torch.view_as_real(pairs * turns[:, None]).flatten(-2)
    expected.backward(grad_output.double())

    ours = [x.to(kernel_device).requires_grad_() for x in inputs]
    output = join_heads(*ours, torch.view_as_real(turns).flatten(1).to(kernel_device), 0.1)
    output.backward(grad_output.to(kernel_device))

    assert_near(output, expected, dtype)
    for actual, wanted in zip(ours, exact, strict=True):
        assert_near(actual.grad, wanted.grad, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_tokens", [3, 70, *(pytest.param(n, marks=pytest.mark.gpu) for n in (30, 200, 700))])
def test_projections_equal_plain_products(kernel_device, monkeypatch, dtype, num_tokens):
    monkeypatch.setattr(devices, "num_processors", lambda _: 100)
    monkeypatch.setattr(layer, "OUR_DTYPES", (dtype,))
    inputs = torch.randn(num_tokens, 600).to(dtype)
    weights = [(torch.randn(height, 600) / 20).to(dtype) for height in (72, 40, 40)]
    biases = [torch.randn(len(weight)).to(dtype) for weight in weights]
    exact = [inputs.double() @ weight.double().T for weight in weights]
    inputs, weights = inputs.to(kernel_device), [weight.to(kernel_device) for weight in weights]

    for actual, expected in zip(layer.project_heads(inputs, weights, [None] * 3), exact, strict=True):
        assert_near(actual, expected, dtype)
    with_biases = layer.project_heads(inputs, weights, [bias.to(kernel_device) for bias in biases])
    for actual, expected, bias in zip(with_biases, exact, biases, strict=True):
        assert_near(actual, expected + bias, dtype)
    assert_near(layer.project_in_parts(inputs, weights[0]).sum(0), exact[0], dtype)
    assert_near(layer.project_gated(inputs, *weights[1:]), exact[1] * exact[1].sigmoid() * exact[2], dtype)
    monkeypatch.setattr(layer, "FEW_TOKENS", 0)
    monkeypatch.setattr(layer, "FEW_MULTIPLICATIONS", 0)
    assert_near(layer.project_gated(inputs, *weights[1:]), exact[1] * exact[1].sigmoid() * exact[2], dtype)


def normalized(values, weight):
    return values / (values.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_parts", [1, 3])
def test_a_norm_first_adds_every_part_to_the_stream(kernel_device, dtype, num_parts):
    stream, parts, weight = torch.randn(5, 72), torch.randn(num_parts, 5, 72).to(dtype), torch.randn(72).to(dtype)
    total = stream.double() + parts.double().sum(0)
    stream = stream.to(kernel_device)
    output = layer.add_and_norm(stream, parts.to(kernel_device), weight.to(kernel_device), 0.1)
    assert_near(stream, total, torch.float32)
    assert_near(output, normalized(total, weight.double()), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("with_norms", [False, True])
@pytest.mark.parametrize("as_on_amd", [False, True])
def test_rotating_is_multiplying_complex_numbers(kernel_device, monkeypatch, dtype, with_norms, as_on_amd):
    if as_on_amd:
        monkeypatch.setattr(devices, "can_choose_pointers", lambda _: False)
    states, norms = [torch.randn(5, n, 24).to(dtype) for n in (3, 2)], [torch.randn(24).to(dtype) for _ in range(2)]
    angles = 3 * torch.randn(5, 12)
    ours = [each.to(kernel_device, copy=True) for each in states]
    tables = [table.repeat(1, 2).to(kernel_device, dtype) for table in (angles.cos(), angles.sin())]
    layer.rotate(*ours, *tables, tuple(n.to(kernel_device) for n in norms) if with_norms else None, 0.1)
    for actual, each, norm in zip(ours, states, norms, strict=True):
        exact = normalized(each.double(), norm.double()) if with_norms else each.double()
        turned = torch.complex(*exact.chunk(2, -1)) * (1j * angles.double()[:, None]).exp()
        assert_near(actual, torch.cat([turned.real, turned.imag], -1), dtype)


def controls(rows, device, temperature=1.0, top_k=0, top_p=1.0):
    def column(value, dtype):
        return torch.as_tensor(value, dtype=dtype).expand(rows).contiguous().to(device)

    keys = torch.randint(2**63 - 1, (rows,), generator=torch.Generator().manual_seed(1))
    return Controls(
        keys.to(device), column(temperature, torch.float32), column(top_k, torch.int64), column(top_p, torch.float32)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("vocabulary", [Vocabulary(5000), Vocabulary(4000, softcap=9.0)])
def test_triton_draws_the_tokens_that_torch_draws(triton_device, dtype, vocabulary):
    options = {
        "temperature": [1.0, 0.0, 0.7, 2.0, 1.0, 1.5, 1.0, 0.0, 3.0, 1.0, 5.0, 1.0],
        "top_k": [0, 0, 0, 5, 1, 50, 0, 3, 9000, 0, 3000, 0],
        "top_p": [1.0, 1.0, 0.8, 1.0, 1.0, 0.5, 0.01, 0.5, 1.0, 0.99, 1.0, 1.0],
    }
    logits = (torch.randn(12, 5120) * 2).to(dtype)
    logits[-1] -= 40
    positions = torch.arange(12) * 1000

    expected = torch_sample(logits, positions, controls(12, "cpu", **options), vocabulary)
    tokens, logprob = sample(
        logits.to(triton_device), positions.to(triton_device), controls(12, triton_device, **options), vocabulary
    )

    assert tokens.tolist() == expected[0].tolist()
    torch.testing.assert_close(logprob.cpu(), expected[1], atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [8, 5, 3, 2, 1, 1]),
        ({"temperature": 0.5}, [64, 25, 9, 4, 1, 1]),
        ({"top_k": 3}, [8, 5, 3, 0, 0, 0]),
        ({"top_k": 5}, [8, 5, 3, 2, 1, 1]),  # a tie with the last is kept
        ({"top_p": 0.6}, [8, 5, 0, 0, 0, 0]),
        ({"top_k": 4, "top_p": 0.85}, [8, 5, 3, 0, 0, 0]),  # 16/18 of what top-k left, but only 16/20 of the whole
        ({"temperature": 0.0}, [1, 0, 0, 0, 0, 0]),
    ],
)
def test_draws_have_the_right_frequencies_across_blocks(device, options, weights):
    draws, ids = 4000, torch.tensor([4100, 7, 2048, 2047, 4101, 0])
    logits = torch.full((4200,), -50.0).index_put((ids,), torch.tensor([8.0, 5, 3, 2, 1, 1]).log())
    logits[4150:] = 50  # beyond the vocabulary
    positions = torch.arange(draws, device=device) % 7

    tokens, logprob = sample(
        logits.to(device).expand(draws, -1), positions, controls(draws, device, **options), Vocabulary(4150)
    )

    counts = tokens.cpu().bincount(minlength=4200)[ids]
    shares = torch.tensor(weights) / sum(weights)
    assert counts.sum() == draws
    assert ((counts - draws * shares).abs() <= 4 * (draws * shares * (1 - shares)).sqrt()).all()
    unfiltered = (logits[:4150] / (options.get("temperature") or 1)).log_softmax(0)
    torch.testing.assert_close(logprob.cpu(), unfiltered[tokens.cpu()])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy remarks on the NaNs
def test_nan_logits_give_a_real_token_and_a_nan_logprob(kernel_device):
    logits = torch.full((2, 128), torch.nan, device=kernel_device)
    positions = torch.zeros(2, dtype=torch.long, device=kernel_device)
    tokens, logprob = sample(logits, positions, controls(2, kernel_device, temperature=[0.0, 1.0]), Vocabulary(100))
    assert ((tokens >= 0) & (tokens < 100)).all()
    assert logprob.isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [Vocabulary(4400), Vocabulary(4130, softcap=3.0)])
@pytest.mark.parametrize("keep", [False, True])
def test_m3_chunked_scores_equal_the_direct_ones(kernel_device, monkeypatch, dtype, vocabulary, keep):
    monkeypatch.setattr(logprobs, "TRITON_CHUNK", 130 * 2304)
    monkeypatch.setattr(logprobs, "TORCH_CHUNK", 130 * 128)
    inputs = [torch.randn(130, 16).to(dtype), (torch.randn(4400, 16) / 2).to(dtype)]
    targets, grads = torch.randint(vocabulary.size, (130,)), torch.randn(2, 130)

    exact = [x.double().requires_grad_() for x in inputs]
    logits = (exact[0] @ exact[1].T)[:, : vocabulary.size]
    if vocabulary.softcap:
        logits = vocabulary.softcap * (logits / vocabulary.softcap).tanh()
    distribution = torch.distributions.Categorical(logits=logits / 0.7)
    expected = torch.stack([distribution.log_prob(targets), distribution.entropy()])
    expected.backward(grads.double())

    ours = [x.to(kernel_device).requires_grad_() for x in inputs]
    scores = torch.stack(logprobs.token_scores(*ours, targets.to(kernel_device), vocabulary, 0.7, keep))
    scores.backward(grads.to(kernel_device))

    for actual, wanted in [
        *zip(scores, expected, strict=True),
        *((a.grad, b.grad) for a, b in zip(ours, exact, strict=True)),
    ]:
        assert_near(actual, wanted, dtype)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.slow
def test_m3_a_4_9_gb_table_of_logits_takes_under_1_gb():
    # In a process of its own, because a process's peak never falls.
    script = """
        import re, torch
        from pathlib import Path
        from covey.kernels.logprobs import token_scores
        from covey.kernels.vocabulary import Vocabulary

        def kilobytes(field):
            return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

        hidden, weight = torch.randn(8192, 16, requires_grad=True), torch.randn(150_000, 16, requires_grad=True)
        before = kilobytes("VmRSS")
        scores = token_scores(hidden, weight, torch.randint(150_000, (8192,)), Vocabulary(150_000), 4.0)
        (scores.logprob + scores.entropy).sum().backward()
        print(1024 * (kilobytes("VmHWM") - before))
    """
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, check=True)
    assert 0 < int(result.stdout) < 1e9


class Largest(TorchDispatchMode):
    """The most elements that any operation has given."""

    size = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        if not operation.is_view and not operation._schema.is_mutable:
            tensors = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
            assert all(each.dtype != torch.float64 for each in tensors)
            self.size = max([self.size, *map(torch.numel, tensors)])
        return result


@pytest.mark.parametrize(("window", "softcap"), [(0, 0.0), (45, 2.0)])
def test_torchs_attention_on_an_accelerator_keeps_only_its_inputs_and_works_in_runs(monkeypatch, window, softcap):
    packing = Packing.of([Segment(300), Segment(200, 0), Segment(1, 0), Segment(90, 0)], torch.device("cpu"))
    inputs = [torch.randn(591, count, 8).requires_grad_() for count in (4, 2, 2)]
    expected = packed_attention(*inputs, packing, 0.3, window, softcap)
    expected_grads = torch.autograd.grad(expected.square().sum(), inputs)
    monkeypatch.setattr(devices, "is_accelerator", lambda _: True)
    monkeypatch.setattr("covey.kernels.packed_attention.MOST_SCORES", 40_000)
    kept = set()

    def keep(tensor):
        kept.add(tensor.untyped_storage().data_ptr() if tensor.numel() else None)
        return tensor

    with Largest() as largest:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            output = packed_attention(*inputs, packing, 0.3, window, softcap)
        grads = torch.autograd.grad(output.square().sum(), inputs)

    assert kept <= {None, *(each.data_ptr() for each in inputs)}
    assert largest.size <= 40_000
    for actual, wanted in zip((output, *grads), (expected, *expected_grads), strict=True):
        assert_near(actual, wanted.double(), torch.float32)


def test_torchs_decoding_and_sampling_take_a_few_rows_at_a_time(monkeypatch):
    cache = LayerCache(2, 8, torch.float32, torch.device("cpu"))
    cache.resize(10)
    cache.slots.normal_()
    paging = Paging(torch.arange(10).int().expand(30, -1), torch.full((30,), 5), 100 + torch.arange(30), has_runs=True)
    states, logits = [torch.randn(30, count, 8) for count in (4, 2, 2)], torch.randn(30, 4096)

    def step():
        drawn = sample(logits, paging.depths, controls(30, "cpu", top_p=0.9), Vocabulary(4096))
        return decode_attention(*states, cache, paging, 0.3), *drawn

    expected = step()
    monkeypatch.setattr("covey.kernels.decode_attention.MOST_GATHERED", 17_000)
    monkeypatch.setattr("covey.kernels.sampling.MOST_LOGITS", 17_000)
    with Largest() as largest:
        torch.testing.assert_close(step(), expected)
    assert largest.size <= 17_000


@pytest.mark.gpu
def test_m3_on_the_gpu():
    hidden, weight = (
        torch.randn(rows, 896, device="cuda", dtype=torch.bfloat16, requires_grad=True) for rows in (8192, 150_000)
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    targets = torch.randint(150_000, (8192,), device="cuda")
    scores = logprobs.token_scores(hidden, weight, targets, Vocabulary(150_000), 30.0)
    (scores.logprob + scores.entropy).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 1e9


# Bytes for one block. 99 KiB is the least of any NVIDIA card with bf16.
SHARED_MEMORY = {"sm90": 227 * 1024, "before-sm90": 99 * 1024, "gfx942": 64 * 1024, "gfx950": 160 * 1024}


@pytest.mark.parametrize("flags", [[], pytest.param(["--all"], marks=pytest.mark.slow)], ids=["some", "all"])
def test_every_kernel_compiles_for_each_card_and_fits_in_its_shared_memory(flags):
    # The interpreter accepts Python that the compiler does not.
    pytest.importorskip("triton")
    script, environment = Path(__file__).with_name("compile_kernels.py"), {**os.environ, "TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, script, *flags], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [line.split() for line in result.stdout.splitlines()]
    sources = Path(layer.__file__).with_name("triton").glob("*.py")
    defined = {name for source in sources for name in re.findall(r"def (\w+_kernel)\(", source.read_text())}
    assert {(card, name) for card, name, _ in kernels} == set(itertools.product(SHARED_MEMORY, defined))
    assert [(card, name, size) for card, name, size in kernels if int(size) > SHARED_MEMORY[card]] == []


HASH_IN_ORDER = """
import importlib, sys
for name in sys.argv[1:]:
    for kernel, value in vars(importlib.import_module(f"covey.kernels.triton.{name}")).items():
        if kernel.endswith("_kernel"):
            print(kernel, value.cache_key)
"""


def test_a_kernel_has_one_place_in_tritons_cache_whichever_compiles_first():
    """The start-up trial compiles them in threads. With two keys, a later run could find nothing cached."""
    pytest.importorskip("triton")
    names = sorted(path.stem for path in Path(layer.__file__).with_name("triton").glob("[a-z]*.py"))
    command, environment = [sys.executable, "-c", HASH_IN_ORDER], {**os.environ, "TRITON_INTERPRET": "0"}
    forward, backward = (
        sorted(subprocess.check_output([*command, *order], env=environment, text=True).splitlines())
        for order in (names, names[::-1])
    )
    assert forward
    assert forward == backward
