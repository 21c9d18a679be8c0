"""Launches the attention kernels."""

import functools
from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from tokentide.engine.cuda import attention_kernels, cache_kernels, far_keys, overlap
from tokentide.engine.cuda.work import ITEM_FIELDS, TARGET_PARTS, FarRun
from tokentide.engine.kernels import AttentionLayer
from tokentide.engine.kv_cache import KVCache
from tokentide.engine.scheduling.layout import AttentionShape

# Of one tile of keys. Five stages keep two or three in flight, since looking up a page takes two.
_TILE_VALUES = 8192
_STAGES = 5
_ROTATED_VALUES = 2048
_MANY_ITEMS = 160  # From here on, programs of one warp fill an H200.


@dataclass(frozen=True)
class Geometry:
    """What the kernels know of a layer when they compile. Strides are in values."""

    heads: int
    kv_heads: int
    dim: int
    window: int
    scale: float
    cap: float
    row_stride: int
    query_stride: int
    block_stride: int
    table_stride: int
    page: int
    group: int
    """How many query heads share a KV head."""
    dim_block: int
    tile_keys: int
    fp8: bool


class CudaAttention:
    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        shapes, device = cache.layout.attention, cache.memory.device
        self._fp8 = cache.layout.value_bytes == 1
        self.item_tokens = max(_tile_tokens(shape, self._fp8) for shape in shapes)
        """The most tokens in a prefill item. Layers with smaller tiles divide it further."""
        num_slots = len(cache.block_table)
        items, heads = num_slots + TARGET_PARTS, max(shape.num_heads for shape in shapes)
        self._merge_buffers = (
            torch.empty(items, heads * max(shape.head_dim for shape in shapes), device=device),
            torch.empty(items, heads, device=device),
            torch.zeros(num_slots, heads, dtype=torch.int32, device=device),
        )
        self._geometries: dict[tuple[int, int, int], Geometry] = {}

    def rotate_and_cache(
        self, layer: AttentionLayer, qkv: Tensor, slots: Tensor, positions: Tensor, rows: Tensor
    ) -> None:
        """`rows` are those of the rotary table."""
        pages, rotary, shape = self._cache.pages[layer.index], layer.rotary, layer.shape
        norms = (layer.query_norm, layer.key_norm, layer.value_norm)
        heads_block = max(1, _ROTATED_VALUES // _dim_block(shape))
        programs = triton.cdiv(shape.num_heads, heads_block)
        if layer.holds != "q":
            programs += triton.cdiv(shape.num_kv_heads, heads_block)
        cache_kernels.rotate_and_cache[(len(qkv), programs)](
            qkv,
            _as_bytes_if_fp8(pages.values),
            layer.cache_scales,
            pages.table,
            slots,
            positions,
            rows,
            rotary.table if rotary else None,
            rotary.query_gains if rotary else None,
            *(norm.weight if norm else None for norm in norms),
            self._geometry(layer, qkv),
            layer.holds,
            layer.query_norm.eps if layer.query_norm else 0.0,
            rotary.table.shape[1] // 2 if rotary else 0,
            rotary.distance if rotary else 0,
            heads_block,
            num_warps=2,
            launch_pdl=overlap.SUPPORTED,
        )

    def attend(
        self,
        layer: AttentionLayer,
        qkv: Tensor,
        decodes: Tensor,
        prefills: Tensor,
        far_runs: list[FarRun],
    ) -> Tensor:
        pages, geometry = self._cache.pages[layer.index], self._geometry(layer, qkv)
        out = qkv.new_empty(len(qkv), geometry.heads, geometry.dim)
        tensors = (
            qkv,
            _as_bytes_if_fp8(pages.values),
            layer.cache_scales,
            pages.table,
            layer.sinks,
            out,
        )
        options = {"num_stages": _STAGES, "launch_pdl": overlap.SUPPORTED}
        if items := len(decodes) // ITEM_FIELDS:
            warps, tile_values = _decode_tiling(geometry, items)
            attention_kernels.decode[(items * geometry.kv_heads,)](
                *tensors,
                decodes,
                *self._merge_buffers,
                self._geometry(layer, qkv, tile_values),
                _decode_rows(layer.shape),
                num_warps=warps,
                **options,
            )
        if items := len(prefills) // ITEM_FIELDS:
            tiles = triton.cdiv(self.item_tokens, _tile_tokens(layer.shape, self._fp8))
            rows = _prefill_rows(layer.shape, self._fp8)
            far_masses = None
            if far_runs and far_keys.takes(layer):
                far_masses = far_keys.attend(layer, qkv, pages, far_runs, out)
            attention_kernels.prefill[(items * tiles * geometry.kv_heads,)](
                *tensors,
                prefills,
                far_masses,
                geometry,
                tiles,
                rows,
                num_warps=8 if geometry.dim_block > 256 else 4,
                **options,
            )
        if layer.gated:
            out *= qkv.view(len(qkv), -1, geometry.dim)[:, 1 : 2 * geometry.heads : 2].sigmoid()
        return out.flatten(1)

    def _geometry(
        self, layer: AttentionLayer, qkv: Tensor, tile_values: int = _TILE_VALUES
    ) -> Geometry:
        key = layer.index, qkv.shape[1], tile_values  # Layers that share keys differ in their rows.
        if key not in self._geometries:
            pages, shape = self._cache.pages[layer.index], layer.shape
            page = self._cache.layout.tokens_per_block
            self._geometries[key] = Geometry(
                heads=shape.num_heads,
                kv_heads=shape.num_kv_heads,
                dim=shape.head_dim,
                window=shape.window,
                scale=layer.scale,
                cap=layer.cap,
                row_stride=qkv.shape[1],
                query_stride=shape.head_dim * (2 if layer.gated else 1),
                block_stride=pages.stride * pages.values.shape[1],
                table_stride=pages.table.stride(0),
                page=page,
                group=shape.num_heads // shape.num_kv_heads,
                dim_block=_dim_block(shape),
                fp8=self._fp8,
                tile_keys=max(16, min(page, tile_values // _dim_block(shape))),
            )
        return self._geometries[key]


def _decode_tiling(geometry: Geometry, items: int) -> tuple[int, int]:
    """A program's warps, and its tile's values. On a full GPU, many small ones widen FP8 faster."""
    if not geometry.fp8 or geometry.dim > 128 or items <= TARGET_PARTS + 2:
        return 4, _TILE_VALUES
    return (2, _TILE_VALUES) if items < _MANY_ITEMS else (1, _TILE_VALUES // 2)


def _as_bytes_if_fp8(pages: Tensor) -> Tensor:
    """Kernels for older cards cannot name that type."""
    return pages.view(torch.uint8) if pages.itemsize == 1 else pages


def _dim_block(shape: AttentionShape) -> int:
    return max(16, int(triton.next_power_of_2(shape.head_dim)))


@functools.cache
def _decode_rows(shape: AttentionShape) -> int:
    return max(16, int(triton.next_power_of_2(shape.num_heads // shape.num_kv_heads)))


@functools.cache
def _prefill_rows(shape: AttentionShape, fp8: bool) -> int:
    """Wide heads leave less room in registers. More rows share the cost of widening FP8."""
    rows = 128 if fp8 and shape.head_dim <= 128 else 64 if shape.head_dim <= 256 else 32
    return max(_decode_rows(shape), rows)


def _tile_tokens(shape: AttentionShape, fp8: bool) -> int:
    return _prefill_rows(shape, fp8) * shape.num_kv_heads // shape.num_heads
