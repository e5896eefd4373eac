"""One kernel for y and for the gradients of x, B and C. All four are attention within a chunk, plus a read of a state.

With a for dA_cumsum, a state M of shape (V, K), and e the chunk's last token:

    forward   out_t = Σ_{s ≤ t} (q_t · k_s) exp(a_t − a_s) dt_s v_s + exp(a_t) M q_t
    reverse   out_t = Σ_{s ≥ t} (q_t · k_s) exp(a_s − a_t) dt_t v_s + exp(a_e − a_t) dt_t M q_t

    result    q    k    v    direction
    y         C    B    x    forward
    dx        B    C    dy   reverse
    dC        dy   x    B    forward, summed over the heads of a group
    dB        x    dy   C    reverse, summed over the heads of a group

A program makes one tile of tokens and channels of the result.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch
from ..args import ChunkScan
from .tiles import Tiling, decay, dot, inner_products, load_scalars, load_tile, origin, tiling, tokens_in, unravel


def chunk_scan(a: ChunkScan, y: Tensor) -> None:
    mix(y, a.C, a.B, a.x, a.prev_states, a.dt, a.dA_cumsum, tiling(a.B, a.C, a.x), D=a.D, z=a.z)


def mix(
    out: Tensor,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    states: Tensor | None,
    dt: Tensor,
    dA_cumsum: Tensor,
    tiles: Tiling,
    *,
    reverse: bool = False,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dy: Tensor | None = None,
    dz: Tensor | None = None,
) -> None:
    """Without k and v, or without states (batch, c, H, V, K), that term is left out. Then D v is added, and z gates.

    Given dy as well, the gate runs backward: `out` gets dy · silu(z), and dz is filled in.
    """
    (batch, S, outputs, V), K, (_, H, chunks, L) = out.shape, q.shape[3], dt.shape
    if D is not None:
        D = D.reshape(H, -1).expand(H, V)
    inputs = [value for x in (q, k, v, states, D, z, dy) for value in (x, None if x is None else x.stride())]
    block_k = tiles.depth_for(K)
    programs = batch * chunks * outputs * cdiv(L, tiles.tokens) * cdiv(V, tiles.width)
    sizes = (S, chunks, H, H // q.shape[2], H // outputs, L, K, cdiv(K, block_k), V)
    constants = (reverse, tiles.precision, tiles.tokens, block_k, tiles.width)
    launch(_mix, programs, *inputs, dt.contiguous(), dA_cumsum.contiguous(), out, dz, *sizes, *constants, num_stages=2)


@triton.jit(do_not_specialize=["S", "chunks", "H", "heads_per_query"])
def _mix(
    q: tl.tensor,
    q_strides: tl.tuple,
    k: tl.tensor,
    k_strides: tl.tuple,
    v: tl.tensor,
    v_strides: tl.tuple,
    states: tl.tensor,
    state_strides: tl.tuple,
    D: tl.tensor,
    D_strides: tl.tuple,
    z: tl.tensor,
    z_strides: tl.tuple,
    dy: tl.tensor,
    dy_strides: tl.tuple,
    dt: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    dz: tl.tensor,
    S: tl.tensor,
    chunks: tl.tensor,
    H: tl.tensor,
    heads_per_query: tl.tensor,
    heads_per_output: tl.tensor,
    L: tl.tensor,
    K: tl.tensor,
    k_tiles: tl.tensor,
    V: tl.tensor,
    REVERSE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    outputs = H // heads_per_output
    index, v_tile = unravel(tl.program_id(0), tl.cdiv(V, BLOCK_V))
    index, t_tile = unravel(index, tl.cdiv(L, BLOCK_T))
    index, output = unravel(index, outputs)
    index, c = unravel(index, chunks)
    b = index.to(tl.int64)
    tokens, top = tokens_in(c, S, L), t_tile.to(tl.int32) * BLOCK_T
    t, j = top + tl.arange(0, BLOCK_T), v_tile * BLOCK_V + tl.arange(0, BLOCK_V)
    present = t < tokens
    if v is not None:
        v = origin(v, v_strides, b, c * L, output)

    total = tl.zeros((BLOCK_T, BLOCK_V), tl.float32)
    for member in range(heads_per_output):
        h = output * heads_per_output + member
        first = ((b * H + h) * chunks + c) * L
        queries, q_pitch = origin(q, q_strides, b, c * L, h // heads_per_query), (q_strides[1], q_strides[3])
        own_sums, own_dt = load_scalars(sums + first, t, t < L), load_scalars(dt + first, t, t < L)
        if states is not None:
            state, m_pitch = origin(states, state_strides, b, c, h), (state_strides[3], state_strides[4])
            read = inner_products(
                queries, t, present, q_pitch, state, j, j < V, m_pitch, K, k_tiles, PRECISION, BLOCK_K
            )
            if REVERSE:
                total += read * (decay(tl.load(sums + first + L - 1).to(tl.float32) - own_sums) * own_dt)[:, None]
            else:
                total += read * tl.exp(own_sums)[:, None]
        if k is not None:
            keys, k_pitch = origin(k, k_strides, b, c * L, h // heads_per_query), (k_strides[1], k_strides[3])
            for start in range(
                top if REVERSE else 0, tokens if REVERSE else tl.minimum(top + BLOCK_T, tokens), BLOCK_T
            ):
                s = start + tl.arange(0, BLOCK_T)
                scores = inner_products(
                    queries, t, present, q_pitch, keys, s, s < tokens, k_pitch, K, k_tiles, PRECISION, BLOCK_K
                )
                spans = own_sums[:, None] - load_scalars(sums + first, s, s < L)[None, :]
                if REVERSE:
                    scores = tl.where(s[None, :] >= t[:, None], scores * decay(-spans) * own_dt[:, None], 0.0)
                else:
                    steps = load_scalars(dt + first, s, s < L)
                    scores = tl.where(s[None, :] <= t[:, None], scores * decay(spans) * steps[None, :], 0.0)
                total = dot(scores, load_tile(v, s, s < tokens, v_strides[1], j, V, v_strides[3]), total, PRECISION)

    if D is not None:
        skip = tl.load(D + output * D_strides[0] + j * D_strides[1], mask=j < V, other=0.0).to(tl.float32)
        total += skip[None, :] * load_tile(v, t, present, v_strides[1], j, V, v_strides[3]).to(tl.float32)
    offsets = ((b * S + c * L + t[:, None]) * outputs + output) * V + j[None, :]
    inside = present[:, None] & (j < V)[None, :]
    if z is not None:
        z = origin(z, z_strides, b, c * L, output)
        gate = load_tile(z, t, present, z_strides[1], j, V, z_strides[3]).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        if dy is not None:
            dy = origin(dy, dy_strides, b, c * L, output)
            dout = load_tile(dy, t, present, dy_strides[1], j, V, dy_strides[3]).to(tl.float32)
            tl.store(dz + offsets, dout * total * sigmoid * (1 + gate * (1 - sigmoid)), mask=inside)
            total = dout
        total *= gate * sigmoid
    tl.store(out + offsets, total, mask=inside)
