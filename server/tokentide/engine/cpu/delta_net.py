"""Gated DeltaNet on the CPU.

For each token, a head's matrix S decays, then moves its answer to the key k toward the value v:
S += k (beta (v - k S)). The output is q S. A chunk of tokens does all that with a few products,
since what its tokens write solves one triangular system.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokentide.engine.cpu.linear import rms_norm
from tokentide.engine.kernels import RecurrentLayer
from tokentide.engine.kv_cache import States
from tokentide.engine.scheduling.batch import Batch

_CHUNK_TOKENS = 64
_LENGTH_EPS = 1e-6


def recur(
    layer: RecurrentLayer, states: States, batch: Batch, qkvz: Tensor, strengths: Tensor
) -> Tensor:
    shape = layer.shape
    write, forget = strengths.chunk(2, dim=1)
    log_decay = -layer.decay_rates * F.softplus(forget + layer.decay_bias)
    by_row = (qkvz[:, layer.channels], write.sigmoid(), log_decay)
    # All decodes run together, as sequences of one token.
    runs = [(0, batch.num_decodes, 1)] if batch.num_decodes else []
    runs += [(span.first_row, 1, span.num_rows) for span in batch.spans]
    outputs = []
    for first, count, length in runs:
        rows, starts = slice(first, first + count * length), slice(first, first + count)
        inputs = (part[rows].unflatten(0, (count, length)).transpose(1, 2) for part in by_row)
        slots, fresh = batch.slots[starts], batch.positions[starts] == 0
        output = _run(layer, states, torch.from_numpy(slots), torch.from_numpy(fresh), *inputs)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    gates = qkvz[:, -shape.num_heads * shape.value_dim :]
    return rms_norm(torch.cat(outputs), layer.norm).flatten(1).mul_(F.silu(gates))


def _run(
    layer: RecurrentLayer,
    states: States,
    slots: Tensor,
    fresh: Tensor,
    raw: Tensor,
    beta: Tensor,
    log_decay: Tensor,
) -> Tensor:
    """The inputs and the result are [sequence, head, token, ...]."""
    shape, length = layer.shape, raw.shape[2]
    starts = states.table[slots][:, states.places[..., 0]].long() * states.stride
    matrix_at, tail_at = (starts + states.places[..., 1]).unbind(-1)
    matrices = states.values.unfold(0, shape.matrix_values, 1)
    tails = states.values.unfold(0, shape.tail_values, 1)
    matrix = matrices[matrix_at].unflatten(-1, (shape.key_dim, shape.value_dim))
    tail = tails[tail_at].unflatten(-1, (shape.conv_width - 1, shape.head_channels))
    matrix[fresh], tail[fresh] = 0, 0

    history = torch.cat([tail, raw], dim=2)
    mixed = torch.zeros_like(raw)
    for tap, weights in enumerate(layer.conv):
        mixed.addcmul_(history[:, :, tap : tap + length], weights[:, None])
    query, key, value = F.silu(mixed).split([shape.key_dim, shape.key_dim, shape.value_dim], -1)
    query, key = _unit(query) * shape.key_dim**-0.5, _unit(key)
    chunks = (part.split(_CHUNK_TOKENS, dim=2) for part in (query, key, value, beta, log_decay))
    outputs = [_advance(matrix, *chunk) for chunk in zip(*chunks, strict=True)]

    matrices[matrix_at], tails[tail_at] = matrix.flatten(2), history[:, :, length:].flatten(2)
    return torch.cat(outputs, dim=2)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _LENGTH_EPS)


def _advance(
    matrix: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, log_decay: Tensor
) -> Tensor:
    """Moves `matrix` past a chunk, in place, and returns the chunk's outputs."""
    total = log_decay.cumsum(-1)[..., None]
    between = (total - total.mT).tril().exp().tril()
    beta, since_start = beta[..., None], total.exp()
    written: Tensor = torch.linalg.solve_triangular(
        beta * between * (key @ key.mT),
        beta * (value - since_start * (key @ matrix)),
        upper=False,
        unitriangular=True,
    )
    output = since_start * (query @ matrix) + (between * (query @ key.mT)) @ written
    matrix.mul_(since_start[..., -1:, :]).add_((key * between[..., -1, :, None]).mT @ written)
    return output
