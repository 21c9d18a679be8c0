"""Each CUDA kernel against plain PyTorch, which the CPU's kernels match too."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.engine.plain_kernels import PlainKernels
from tests.engine.test_draw import DrawContract
from tokentide.engine.kernels import (
    AttentionLayer,
    ExpertWeights,
    Gate,
    Norm,
    Operand,
    RecurrentLayer,
    Rotary,
    Routing,
)
from tokentide.engine.kv_cache import KVCache, memory_shape
from tokentide.engine.matrices import Quantized, to_fp8, widen
from tokentide.engine.models.builder import head_channels
from tokentide.engine.scheduling.batch import Batch, Span
from tokentide.engine.scheduling.layout import AttentionShape, CacheLayout, RecurrentShape

CPU = PlainKernels()


def on_cpu(value):
    if dataclasses.is_dataclass(value):
        fields = {it.name: on_cpu(getattr(value, it.name)) for it in dataclasses.fields(value)}
        return type(value)(**fields)
    if isinstance(value, torch.Tensor):
        return value.to("cpu", torch.float32 if value.is_floating_point() else None, copy=True)
    return value


def random(kernels, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(kernels.device, kernels.dtype)


def assert_close(kernels, actual, expected, limit=None, rowwise=True):
    """Row by row, so that one wrong row cannot hide among many right ones."""
    expected = expected.double().cpu()
    errors = (actual.double().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
    error = errors.max() if rowwise else errors.mean()
    assert error < (limit or (1e-4 if kernels.dtype == torch.float32 else 2e-2))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_norm(kernels, size, scale=1.0):
    return Norm(random(kernels, size, scale=scale).float(), 1e-5)


@pytest.mark.parametrize("rows", [1, 3])
def test_products(kernels, rows):
    x, weight, bias = random(kernels, rows, 2400), random(kernels, 22, 2400), random(kernels, 22)
    norm = random_norm(kernels, 2400, scale=0.02)
    normed = F.rms_norm(x.double(), (2400,), norm.weight.double(), norm.eps)
    product = normed @ weight.double().T + bias
    linear, identity = kernels.linear(weight, bias), kernels.linear(torch.eye(11).to(x))
    assert_close(kernels, linear.multiply(Operand(x, norm)), product)
    gate, up = product.chunk(2, dim=1)
    for kind, activated in ("silu", F.silu(gate)), ("gelu", F.gelu(gate, approximate="tanh")):
        joined = identity.multiply(linear.gated(Operand(x, norm), Gate(kind)))
        assert_close(kernels, joined, activated * up)
    for own_bias in (None, bias):
        residual = random(kernels, rows, 22, scale=50)
        expected = residual + 0.5 * (x.double() @ weight.double().T + (own_bias is bias) * bias)
        kernels.linear(weight, own_bias).add_to(residual, Operand(x), 0.5)
        assert_close(kernels, residual, expected)
    residual = random(kernels, rows, 2400, scale=0.02)
    expected = (residual + normed) * 3
    kernels.add_normed(residual, x, norm, torch.full((1,), 3.0, device=x.device))
    assert_close(kernels, residual, expected)


@pytest.mark.parametrize("rows", [1, 3, 70, 260])
@pytest.mark.parametrize("extras", [False, True])
def test_experts(kernels, rows, extras):
    if rows > 30 and kernels.device.type != "cuda":
        pytest.skip("too slow in the interpreter")
    count, hidden, inner = 6, 1088 if kernels.device.type == "cuda" else 80, 48
    shapes = [(count, 2 * inner, hidden), (count, hidden, inner)]
    shapes += [shape[:2] for shape in shapes] if extras else []
    weights = ExpertWeights(*(random(kernels, *shape, scale=0.1) for shape in shapes))
    gate = Gate("clamped", 1.7, 1.0) if extras else Gate()
    routing = Routing(3, extras, random(kernels, count).float() if extras else None)
    x = Operand(random(kernels, rows, hidden), random_norm(kernels, hidden))
    logits = torch.rand(rows, count).argsort().to(x.values) / 2  # With no ties.
    expected = torch.zeros(rows, hidden)
    reference = CPU.experts(on_cpu(weights), gate, on_cpu(routing))
    reference.add_to(expected, on_cpu(x), on_cpu(logits), 0.5)
    experts, actual = kernels.experts(weights, gate, routing), torch.zeros_like(x.values)
    for _ in range(2):  # The second pass finds what the first left behind.
        experts.add_to(actual, x, logits, 0.25)
    assert_close(kernels, actual, expected)


FORMATS = ["fp8", "fp8 static", "fp8 blocks", "fp8 weights", "int4", "int4 reordered", "mxfp4"]


def random_matrix(kernels, name, *shape):
    *experts, outputs, inputs = shape
    if "fp8" in name:
        weight = random(kernels, *shape, scale=0.1) * random(kernels, *experts, outputs, 1).exp()
        matrix = to_fp8(weight, 128 if "blocks" in name else 0)
        fields = {"fp8_inputs": "weights" not in name, "input_scale": 0.2 * ("static" in name)}
        return dataclasses.replace(matrix, **fields)
    group = 128 if name == "int4" else 32
    codes = torch.randint(256, (*experts, outputs, inputs // 2), dtype=torch.uint8)
    scales = random(kernels, *experts, -(-inputs // group), outputs, scale=0.02)
    zeros = torch.randint_like(scales, 16, dtype=torch.uint8) if "int4" in name else None
    order = torch.rand(*experts, inputs).argsort().int().to(kernels.device)
    order = order if "reordered" in name else None
    return Quantized(name.split()[0], codes.to(kernels.device), scales, group, zeros, order)


def tolerance(kernels, name):
    """Rounding an input to FP8 changes it by 2.6% on average."""
    rounds_inputs = kernels.device.type == "cuda" and "fp8" in name and "weights" not in name
    return 0.09 if rounds_inputs else None


@pytest.mark.parametrize("name", FORMATS)
def test_quantized_products(kernels, name):
    on_gpu = kernels.device.type == "cuda"
    hidden, inner = (4256, 352) if on_gpu else (160, 32)
    matrices = [random_matrix(kernels, name, *it) for it in [(2 * inner, hidden), (hidden, inner)]]
    biases = [random(kernels, size) for size in (2 * inner, hidden)]
    ours = [kernels.linear(*pair) for pair in zip(matrices, biases, strict=True)]
    theirs = [CPU.linear(*map(on_cpu, pair)) for pair in zip(matrices, biases, strict=True)]
    for rows in (1, 5, 13, 25, 40, 128, 200, 600) if on_gpu else (1, 2, 9, 17):
        x = Operand(random(kernels, rows, hidden), random_norm(kernels, hidden, 0.1))
        results = []
        for (gate_up, down), operand in (theirs, on_cpu(x)), (ours, x):
            residual = torch.zeros_like(operand.values)
            down.add_to(residual, gate_up.gated(operand, Gate()), 0.5)
            results.append((gate_up.multiply(operand), residual))
        for expected, actual in zip(*results, strict=True):
            limit = tolerance(kernels, name)
            assert_close(kernels, actual, expected, limit and 2 * limit, rowwise=False)


@pytest.mark.parametrize("rows", [1, 3])
def test_the_tilings_of_tall_4_bit_matrices(kernels, monkeypatch, rows):
    from tokentide.engine.cuda import elementwise, few_rows, matvec

    for module in (matvec, few_rows):
        monkeypatch.setattr(module, "_TALL", 0)
    matrix = random_matrix(kernels, "int4", 72, 1152)
    x = Operand(random(kernels, rows, 1152), random_norm(kernels, 1152, 0.1))
    expected = CPU.linear(on_cpu(matrix)).multiply(on_cpu(x))
    first, up = expected.chunk(2, dim=1)
    linear = kernels.linear(matrix)
    assert_close(kernels, linear.multiply(x), expected)
    assert_close(kernels, elementwise.apply(linear.gated(x, Gate())), F.silu(first) * up)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["fp8", "fp8 static"])
@pytest.mark.parametrize("biased", [False, True])
def test_the_fused_fp8_gate_of_many_rows_is_that_of_cublas(kernels, monkeypatch, name, biased):
    from tokentide.engine.cuda import elementwise, gated_fp8

    rows, outputs, inputs = 2300, 2304, 672
    bias = random(kernels, outputs) if biased else None
    linear = kernels.linear(random_matrix(kernels, name, outputs, inputs), bias)
    x, results = Operand(random(kernels, rows, inputs)), []
    for least_busy in (0, 2):
        monkeypatch.setattr(gated_fp8, "_LEAST_BUSY", least_busy)
        results.append(elementwise.apply(linear.gated(x, Gate())))
    assert_close(kernels, *results)


@pytest.mark.parametrize("name", ["fp8 blocks", "int4 reordered", "mxfp4"])
def test_quantized_experts(kernels, name):
    on_gpu = kernels.device.type == "cuda"
    hidden, inner = (1056, 256) if on_gpu else (32, 32)
    shapes = (3, 2 * inner, hidden), (3, hidden, inner)
    weights = ExpertWeights(*(random_matrix(kernels, name, *shape) for shape in shapes))
    ours, theirs = (
        each.experts(own, Gate(), Routing(2))
        for each, own in [(kernels, weights), (CPU, on_cpu(weights))]
    )
    for rows in (1, 5, 70, 260) if on_gpu else (1, 2):
        x = Operand(random(kernels, rows, hidden), random_norm(kernels, hidden, 0.1))
        logits = torch.rand(rows, 3).argsort().to(x.values)
        expected, actual = torch.zeros(rows, hidden), torch.zeros_like(x.values)
        theirs.add_to(expected, on_cpu(x), on_cpu(logits))
        ours.add_to(actual, x, logits)
        assert_close(kernels, actual, expected, tolerance(kernels, name), rowwise=False)


@pytest.mark.parametrize("name", ["fp8 blocks", "int4 reordered", "mxfp4"])
def test_widening(kernels, name):
    from tokentide.engine.cuda import formats

    matrix = random_matrix(kernels, name, 2, 20, 160)
    wide = formats.widen(formats.DeviceMatrix(matrix, kernels.dtype), kernels.dtype)
    assert_close(kernels, wide.codes, widen(matrix))


@pytest.mark.parametrize(
    ("value_bytes", "first", "length"),
    [(1, 8192, 32_000), (None, 8192, 56_500), (None, 100, 24_000)],
)
def test_attention_over_a_long_cache_is_close_to_float32(kernels, value_bytes, first, length):
    """Rounding keys and values to FP8 alone accounts for an error of about 3.8%."""
    first, length = (first, length) if kernels.device.type == "cuda" else (3, 12)
    shape = AttentionShape(4, 2, 128)
    scales = torch.tensor([[0.02, 0.05], [0.3, 0.01]], device=kernels.device)
    layer = AttentionLayer(0, shape, 0.1, cache_scales=scales if value_bytes else None)
    loader = scattered_cache(kernels, [shape], [], length, value_bytes)
    qkv = random(kernels, length, 8 * 128)
    queries, keys, values = qkv.float().view(length, 8, 128).transpose(0, 1).split([4, 2, 2])
    positions = np.arange(length, dtype=np.int32)
    for start, end in (0, first), (first, length - 1), (length - 1, length):
        zeros = 0 * positions[start:end]
        spans = [Span(0, end - start, 0, start)] if end - start > 1 else []
        batch = Batch(zeros, positions[start:end], zeros, 1 - len(spans), spans, zeros)
        results = loader.load(batch).attend(layer, qkv[start:end].clone())
        for last in {(start + end) // 2, end - 1}:
            seen = queries[:, [last]], keys[:, : last + 1], values[:, : last + 1]
            expected = F.scaled_dot_product_attention(*seen, scale=0.1, enable_gqa=True)
            actual, expected = results[[last - start]], expected.reshape(1, -1)
            print(f"error {(actual - expected).norm() / expected.norm():.4f}")
            assert_close(kernels, actual, expected, 0.05 if value_bytes else None)


@pytest.mark.parametrize("many_items", [0, 1000])
def test_the_tilings_of_many_decodes_over_an_fp8_cache(kernels, monkeypatch, many_items):
    from tokentide.engine.cuda import attention

    longest, shape = 3000 if kernels.device.type == "cuda" else 68, AttentionShape(4, 1, 128)
    layer = AttentionLayer(0, shape, 0.1)
    ours, theirs = (scattered_cache(each, [shape], [], longest, 1) for each in (kernels, CPU))
    monkeypatch.setattr(attention, "TARGET_PARTS", -2)  # Only now that it has sized the buffers.
    monkeypatch.setattr(attention, "_MANY_ITEMS", many_items)
    for batch in mixed_batches(longest):
        qkv = random(kernels, batch.num_rows, 6 * 128)
        expected = theirs.load(batch).attend(layer, on_cpu(qkv))
        assert_close(kernels, ours.load(batch).attend(layer, qkv), expected)


def scattered_cache(kernels, attention, recurrent, longest, value_bytes=None):
    layout = CacheLayout(
        attention,
        recurrent,
        tokens_per_block=kernels.tokens_per_block,
        value_bytes=value_bytes or kernels.dtype.itemsize,
        max_seq_len=longest,
    )
    blocks = 4 * ((layout.count_blocks(longest) + 3) * len(layout.windows) + layout.state_blocks)
    memory = torch.full(memory_shape(layout, blocks), 255, dtype=torch.uint8, device=kernels.device)
    cache = KVCache(memory, layout, kernels.dtype, num_slots=4, max_seq_len=longest)
    cache.block_table.view(-1).copy_(torch.randperm(blocks)[: cache.block_table.numel()])
    return kernels.step_loader(cache)


def batch_of(step):
    """`step` lists (slot, start, end), decodes first."""
    positions = np.concatenate([np.arange(a, b, dtype=np.int32) for _, a, b in step])
    slots = np.concatenate([np.full(b - a, slot, np.int32) for slot, a, b in step])
    spans = [Span(slots.tolist().index(s), b - a, s, a) for s, a, b in step if b - a > 1]
    return Batch(0 * slots, positions, slots, len(step) - len(spans), spans, slots[:0])


def mixed_batches(longest):
    # The interpreter has time for few rows.
    steps = [[(2, 0, 1), (0, 0, 5), (3, 0, 2)], [(3, 2, 3), (0, 5, longest - 2), (2, 1, 3)]]
    if longest > 200:
        steps += [
            [(2, 3, 4), (1, 0, 127)],
            [(1, 127, 128), (2, 4, 63)],
            [(1, 128, 129), (2, 63, 64)],
        ]
    for step in [*steps, [(0, longest - 2, longest - 1), (3, 3, 5)], [(0, longest - 1, longest)]]:
        yield batch_of(step)


@pytest.mark.parametrize(
    ("shape", "extras"),
    [
        (AttentionShape(4, 1, 128), "rotary"),
        (AttentionShape(6, 2, 80, 40), "rotary norm sinks"),
        (AttentionShape(1, 1, 256), "cap"),
        (AttentionShape(2, 1, 256), "rotary partial norm gated"),
        (AttentionShape(2, 1, 512), "rotary proportional norm qk"),
    ],
)
def test_attention_over_scattered_blocks(kernels, shape, extras):
    if shape.head_dim > 128 and kernels.device.type != "cuda":
        shape = dataclasses.replace(shape, head_dim=32)
    longest, dim = 3000 if kernels.device.type == "cuda" else 68, shape.head_dim
    pairs = dim // 8 if "partial" in extras or "proportional" in extras else dim // 2
    angles = torch.rand(longest, pairs, device=kernels.device) * 6
    table, gains = torch.cat([angles.cos(), angles.sin()], dim=1), 1 + angles[:, 0] / 20
    rotary = Rotary(table, pairs if "partial" in extras else dim // 2, gains)
    layer = AttentionLayer(
        1,
        shape,
        dim**-0.5,
        rotary if "rotary" in extras else None,
        *(random_norm(kernels, dim) if "norm" in extras else None for _ in "qkv"),
        cap=2.0 if "cap" in extras else 0.0,
        sinks=random(kernels, shape.num_heads).float() + 2 if "sinks" in extras else None,
        holds="qk" if "qk" in extras else "qkv",
        gated="gated" in extras,
    )
    sharing = dataclasses.replace(layer, holds="q", key_norm=None, value_norm=None)
    shapes = [AttentionShape(1, 1, 64), shape]  # The first has larger tiles, and smaller pages.
    ours, theirs = (scattered_cache(each, shapes, [], longest) for each in (kernels, CPU))
    for batch in mixed_batches(longest):
        for each in (layer, sharing) if "qk" in extras else (layer,):
            heads = shape.num_heads * (1 + each.gated) + shape.num_kv_heads * (len(each.holds) - 1)
            qkv = random(kernels, batch.num_rows, heads * dim)
            expected = theirs.load(batch).attend(on_cpu(each), on_cpu(qkv))
            assert_close(kernels, ours.load(batch).attend(each, qkv), expected)


@pytest.mark.parametrize("output_rows", [[0, 39], [0, 44, 17], [0], [0, 2, 20, 39, 44]])
def test_a_step_narrowed_to_its_outputs_gives_those_and_caches_all(kernels, output_rows):
    shape = AttentionShape(4, 1, 64)
    layer = AttentionLayer(0, shape, 0.1)
    ours, theirs = (scattered_cache(each, [shape], [], 68) for each in (kernels, CPU))
    for step, rows in (
        ([(2, 0, 1), (0, 0, 39), (3, 0, 5)], output_rows),
        ([(0, 39, 40), (3, 5, 6)], [0, 1]),
    ):
        batch = dataclasses.replace(batch_of(step), output_rows=np.array(rows, np.int32))
        qkv = random(kernels, batch.num_rows, 6 * 64)
        expected, narrowed = theirs.load(batch).attend(layer, on_cpu(qkv)), ours.load(batch)
        narrowed.narrow_to_outputs()
        assert_close(kernels, narrowed.attend(layer, qkv)[rows], expected[rows])


def decodes_between_chunks():
    """A chunk meets each number of deferred updates, and leaves decodes each number of places."""
    position = 0
    for length in [1, 1, *[1, 1, 1, 2] * 4, 1, 1]:
        yield batch_of([(1, position, position + length)])
        position += length


@pytest.mark.parametrize(
    "shape", [RecurrentShape(1, 2, 128, 128, 4), RecurrentShape(2, 2, 24, 40, 3)]
)
def test_recurrent_layers_over_scattered_blocks(kernels, shape):
    longest, heads = 3000 if kernels.device.type == "cuda" else 68, shape.num_heads
    layer = RecurrentLayer(
        1,
        shape,
        head_channels(shape, kernels.device),
        random(kernels, shape.conv_width, heads, shape.head_channels).float(),
        torch.tensor([0.02, 0.8], device=kernels.device),
        random(kernels, heads).float(),
        random_norm(kernels, shape.value_dim),
    )
    ours, theirs = (
        scattered_cache(each, [AttentionShape(1, 1, 64)], [shape] * 2, longest)
        for each in (kernels, CPU)
    )
    width = 2 * (shape.num_key_heads * shape.key_dim + heads * shape.value_dim)
    for batch in [*mixed_batches(longest), *decodes_between_chunks()]:
        inputs = random(kernels, batch.num_rows, width), random(kernels, batch.num_rows, 2 * heads)
        expected = theirs.load(batch).recur(on_cpu(layer), *map(on_cpu, inputs))
        actual = ours.load(batch).recur(layer, *inputs)
        assert_close(kernels, actual, expected, rowwise=False)
        # The norm magnifies bf16's rounding in the few rows whose output is tiny.
        assert_close(kernels, actual, expected, 0.1 if kernels.device.type == "cuda" else None)


class TestCudaDraw(DrawContract):
    @pytest.fixture
    def device_kernels(self, kernels):
        return kernels

    @pytest.fixture
    def draws(self, kernels):
        return 20_000 if kernels.device.type == "cuda" else 40
