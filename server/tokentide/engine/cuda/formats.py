"""How kernels read a matrix, whatever its format. See `matrices.py`.

A kernel takes a matrix as its `codes`, `scales`, `zeros` and `order`, and as `F`, its `Format`.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokentide.engine.cuda import card
from tokentide.engine.matrices import CHUNK, FP8_MAX, Matrix

HAS_FP8 = card.CAPABILITY >= (8, 9)
_HAS_FP8 = tl.constexpr(HAS_FP8)
_FP8_MAX = tl.constexpr(FP8_MAX)

# PTX that spreads four bytes' halves over two registers, then makes two bf16 of each register.
_SPREAD = "prmt.b32 $0, t, {0}, 0x4140; prmt.b32 $1, t, {0}, 0x4342;".format
_LOW_HALVES = tl.constexpr("{ .reg .b32 t; and.b32 t, $2, 0x0F0F0F0F;")
_HIGH_HALVES = tl.constexpr("{ .reg .b32 t; shr.u32 t, $2, 4; and.b32 t, t, 0x0F0F0F0F;")
_AS_128_MORE = tl.constexpr(_SPREAD("0x43") + "}")
_AS_TINY_FLOATS = tl.constexpr(
    _SPREAD("0")
    + "".join(f"mul.lo.u32 {r}, {r}, 0x1040; and.b32 {r}, {r}, 0x81C081C0;" for r in ("$0", "$1"))
    + "}"
)


@dataclass(frozen=True)
class Format:
    kind: str
    height: int
    inputs: int
    group: int
    groups: int
    width: int
    """Of a row of codes."""


class DeviceMatrix:
    def __init__(self, matrix: Matrix, dtype: torch.dtype) -> None:
        height, inputs = matrix.shape[-2:]
        self.tensors: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
        self.fp8_inputs, self.input_scale = False, 0.0
        if isinstance(matrix, Tensor):
            self.tensors = matrix.to(dtype).contiguous(), None, None, None
            self.format = Format("plain", height, inputs, inputs, 1, inputs)
            return
        codes, scales = matrix.codes.contiguous(), matrix.scales.contiguous()
        self.tensors = codes, scales, matrix.zeros, matrix.order
        sizes = matrix.group, scales.shape[-2], codes.shape[-1]
        self.format = Format(matrix.kind, height, inputs, *sizes)
        self.fp8_inputs, self.input_scale = matrix.fp8_inputs and HAS_FP8, matrix.input_scale

    @property
    def codes(self) -> Tensor:
        return self.tensors[0]


def has_kernels(matrix: Matrix) -> bool:
    """Others are widened when they load."""
    if isinstance(matrix, Tensor):
        return True
    inputs = matrix.shape[-1]
    whole_groups = (
        matrix.group == inputs or matrix.group % (128 if matrix.kind == "fp8" else CHUNK) == 0
    )
    return inputs % CHUNK == 0 and whole_groups


@triton.jit
def from_fp8(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if _HAS_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # In float32's places, the same bits mean 2 ** -120 times as much.
        bits = codes.to(tl.uint32)
        values = ((bits & 128) << 24 | (bits & 127) << 20).to(tl.float32, bitcast=True) * 2.0**120
    return values.to(DTYPE)


@triton.jit
def to_fp8(values: tl.tensor) -> tl.tensor:
    """The bytes of the nearest values, or of the largest."""
    if _HAS_FP8:
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        bits = (tl.minimum(tl.abs(values), _FP8_MAX) * 2.0**-120).to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20
        codes = (rounded | tl.where(values < 0, 128, 0)).to(tl.uint8)
    return codes


@triton.jit
def from_nibbles(codes: tl.tensor, HIGH: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    """In float32, by moving bits, since a conversion of integers is several times slower."""
    bits = codes.to(tl.uint32) >> (4 if HIGH else 0)
    if F.kind == "int4":
        values = (bits & 15 | 0x4B000000).to(tl.float32, bitcast=True) - 2.0**23
    else:
        values = ((bits & 8) << 28 | (bits & 7) << 22).to(tl.float32, bitcast=True) * 2.0**126
    return values


@triton.jit
def weights_of(
    codes: tl.tensor, scale: tl.tensor, zero: tl.tensor, HIGH: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    """In the type of `scale`. In bf16, each instruction serves two values."""
    if scale.dtype != tl.bfloat16:
        weights = (from_nibbles(codes, HIGH, F) - zero) * scale
    else:
        ASM: tl.constexpr = (_HIGH_HALVES if HIGH else _LOW_HALVES) + (
            _AS_128_MORE if F.kind == "int4" else _AS_TINY_FLOATS
        )
        weights = tl.inline_asm_elementwise(ASM, "=r,=r,r", [codes], tl.bfloat16, True, 4)
        if F.kind == "int4":
            weights -= (zero.to(tl.uint16) | 0x4300).to(tl.bfloat16, bitcast=True)
            weights *= scale
        else:
            weights = weights * tl.full((), 2.0**126, tl.bfloat16) * scale
    return weights


@triton.jit
def scale_places(
    expert: tl.tensor, rows: tl.tensor, inputs: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    """Where the scales and zeros of these rows and inputs lie. Inputs may be past the end."""
    return (expert * F.groups + tl.minimum(inputs // F.group, F.groups - 1)) * F.height + rows


@triton.jit
def input_places(
    order: tl.tensor, expert: tl.tensor, columns: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    if order is not None:
        columns = tl.load(order + expert * F.inputs + columns, columns < F.inputs, other=0)
    return columns


@triton.jit
def load_scales(
    scales: tl.tensor,
    zeros: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    F: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """The scales and zeros of a 4-bit tile: one for each row, or else for each of its chunks."""
    if F.group % K == 0:
        places = scale_places(expert, rows, start, F)
    else:
        places = scale_places(expert, rows[:, None], start + tl.arange(0, K // 32)[None, :] * 32, F)
    return load_by_word(scales, places), 0.0 if zeros is None else load_by_word(zeros, places)


@triton.jit
def load_by_word(values: tl.tensor, places: tl.tensor) -> tl.tensor:
    """A loop can only fetch ahead what it loads in at least four bytes."""
    BITS: tl.constexpr = values.dtype.element_ty.primitive_bitwidth
    words = tl.load(values.to(tl.pointer_type(tl.uint32)) + (places * (BITS // 8) >> 2))
    bits = words >> (places * BITS & 31).to(tl.uint32)
    bits = bits.to(tl.uint8 if BITS == 8 else tl.uint16 if BITS == 16 else tl.uint32)
    return bits.to(values.dtype.element_ty, bitcast=True)


@triton.jit
def load_tile(
    codes: tl.tensor,
    scale_and_zero: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    F: tl.constexpr,
    K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[row, K / 2] twice: a 4-bit matrix at `half_columns`, and at 16 more."""
    columns = start // 2 + tl.arange(0, K // 2)[None, :]
    sources = codes + (expert * F.height + rows)[:, None] * F.width + columns
    packed = tl.load(sources, columns < F.width, other=0) if F.inputs % K else tl.load(sources)
    scale = _spread(scale_and_zero[0].to(DTYPE), K // 2)
    zero = _spread(scale_and_zero[1], K // 2) if F.kind == "int4" else 0.0
    return weights_of(packed, scale, zero, False, F), weights_of(packed, scale, zero, True, F)


@triton.jit
def half_columns(start: tl.tensor, K: tl.constexpr) -> tl.tensor:
    steps = tl.arange(0, K // 2)
    return start + steps // 16 * 32 + steps % 16


@triton.jit
def _spread(values: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if len(values.shape) == 1:
        values = values[:, None]
    else:
        ROWS: tl.constexpr = values.shape[0]
        GROUPS: tl.constexpr = values.shape[1]
        values = values[:, :, None].broadcast_to(ROWS, GROUPS, WIDTH // GROUPS).reshape(ROWS, WIDTH)
    return values


@triton.jit
def _widen(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    K: tl.constexpr,
) -> None:
    start, expert = tl.program_id(0) * K, tl.program_id(2).to(tl.int64)
    rows = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), F.height - 1)
    starts = (expert * F.height + rows)[:, None] * F.inputs
    if F.kind == "fp8":
        columns = start + tl.arange(0, K)[None, :]
        values = from_fp8(tl.load(codes + starts + columns, columns < F.inputs), tl.float32)
        values *= tl.load(scales + scale_places(expert, rows, start, F))[:, None]
        tl.store(out + starts + columns, values, columns < F.inputs)
    else:
        scale_and_zero = load_scales(scales, zeros, expert, rows, start, F, K)
        halves = load_tile(codes, scale_and_zero, expert, rows, start, F, K, tl.float32)
        for half in tl.static_range(2):
            columns = (half_columns(start, K) + 16 * half)[None, :]
            targets = out + starts + input_places(order, expert, columns, F)
            tl.store(targets, halves[half], columns < F.inputs)


def widen(matrix: DeviceMatrix, dtype: torch.dtype) -> DeviceMatrix:
    """A passing copy, for a product so large that it repays the making."""
    form, codes = matrix.format, matrix.codes
    out = codes.new_empty(*codes.shape[:-1], form.inputs, dtype=dtype)
    experts = len(codes) if codes.ndim == 3 else 1
    grid = (triton.cdiv(form.inputs, 128), triton.cdiv(form.height, 32), experts)
    _widen[grid](*matrix.tensors, out, form, 32, 128)
    return DeviceMatrix(out, dtype)
