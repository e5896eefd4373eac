"""The layer with a cache: prefill, pieces and single tokens."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad

from harness import DEVICE, assert_close, assert_same_bits, mamba3, needs_gpu, offsets
from plain_layer import KINDS, differentiate, exact, make_input, make_layer

Cache = mamba3.Cache
CUTS = (0, 1, 9, 10, 11, 11, 30, 31)


def in_pieces(layer, u, cache):
    ys = []
    for first, stop in pairwise(CUTS):
        ys.append(layer(u[:, first:stop], inference_params=cache))
        cache.seqlen_offset = stop
    return {"y": torch.cat(ys, dim=1)}


def whole(layer, u):
    with torch.enable_grad():
        return {"y": exact(layer, u)["y"]}


def upstream_params():
    return SimpleNamespace(seqlen_offset=0, key_value_memory_dict={})


@pytest.mark.kernels_ci
@pytest.mark.parametrize("make_cache", [Cache, upstream_params])
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_pieces_of_any_length(kind, make_cache):
    layer, u = make_layer(kind), make_input(2, 31)
    assert_close(in_pieces(layer, u, make_cache()), whole(layer, u), torch.float32)


@pytest.mark.parametrize("form", ["bfloat16", "moved", "autocast", "bfloat16 ssm"])
@torch.inference_mode()
def test_pieces_in_a_pool(form, backend):
    dtype = torch.float32 if form == "autocast" else torch.bfloat16
    with torch.inference_mode(False):
        layer, u = make_layer(dtype=dtype, backend=backend), make_input(3, 31, dtype)
        layer = layer.bfloat16() if form == "moved" else layer
        want = whole(layer, u)
    pool = layer.allocate_inference_cache(5, ssm_dtype=torch.bfloat16 if form == "bfloat16 ssm" else None)
    cache = Cache({0: pool}, state_indices=torch.tensor([4, -1, 1], device=DEVICE))
    with torch.autocast(DEVICE, torch.bfloat16, enabled=form == "autocast"):
        got = in_pieces(layer, u, cache)
    want["y"][1] = 0
    assert_close(got, want, torch.bfloat16, limit=0.015)
    assert not any(x[[0, 2, 3]].any() for x in pool)


@torch.no_grad()
def test_upstreams_params_start_again_at_offset_zero():
    layer, u, params = make_layer(), make_input(2, 31), upstream_params()
    first = in_pieces(layer, u, params)
    params.seqlen_offset = 0
    assert_same_bits(in_pieces(layer, u, params), first)


@torch.no_grad()
def test_packed_prefill_then_steps():
    layer, u, cache = make_layer("siso"), make_input(2, 12), Cache()
    layer(torch.cat((u[:1, :3], u[1:, :10]), dim=1), cu_seqlens=offsets((3, 10)), inference_params=cache)
    state, want = cache.key_value_memory_dict[0], whole(layer, u)["y"]
    y, *returned = layer.step(u[[0, 1], [3, 10]], *state)
    assert all(a is b for a, b in zip(returned, state, strict=True))
    later = layer.step(u[[1], [11]][:, None], *state, state_indices=torch.tensor([1], device=DEVICE))[0]
    assert_close({"y": torch.cat((y, later[:, 0]))}, {"y": want[[0, 1, 1], [3, 10, 11]]}, torch.float32)


@torch.no_grad()
def test_seq_idx_continues_the_first_sequence_and_leaves_the_last():
    layer, u, cache = make_layer(), make_input(1, 20), Cache()
    seq_idx = (torch.arange(20, device=DEVICE) >= 8).int()[None]
    ys = [layer(u[:, a:b], seq_idx[:, a:b], inference_params=cache) for a, b in pairwise((0, 5, 13, 20))]
    assert_close({"y": torch.cat(ys, dim=1)}, {"y": layer(u, seq_idx)}, torch.float32)


@pytest.mark.parametrize("S", [1, 7])
def test_gradients_flow_inside_a_call_with_a_cache(S):
    layer, u, cache = make_layer(), make_input(2, 5 + S), Cache()
    layer(u[:, :5], inference_params=cache)
    got = differentiate(layer, u[:, 5:], inference_params=cache)
    want = differentiate(layer, u[:, 5:], lambda tail: layer(torch.cat((u[:, :5], tail), dim=1))[:, 5:])
    assert_close(got, {name: want[name] for name in ("y", "grad.u")}, torch.float32)
    assert not any(x.requires_grad for x in cache.key_value_memory_dict[0])


@torch.no_grad()
def test_compiles_with_a_cache(fresh_compiler):
    layer, u = make_layer(), make_input(2, 9)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    cache = Cache({0: layer.allocate_inference_cache(3)}, state_indices=torch.tensor([2, 0], device=DEVICE))
    ys = [compiled(piece, inference_params=cache) for piece in u.split([8, 1], dim=1)]
    assert_close({"y": torch.cat(ys, dim=1)}, whole(layer, u), torch.float32)


@needs_gpu
@pytest.mark.parametrize("S", [1, 20])
@torch.no_grad()
def test_replays_in_a_graph(S):
    layer, u = make_layer(dtype=torch.bfloat16, backend="cuda"), make_input(2, S, torch.bfloat16)
    eager, captured = (Cache({0: layer.allocate_inference_cache(2)}) for _ in range(2))
    want = [layer(u, inference_params=eager) for _ in range(2)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(u, inference_params=captured)
    for expected in want:
        graph.replay()
        assert torch.equal(y, expected)


@pytest.mark.parametrize("S", [1, 5])
def test_a_tangent_is_refused_and_not_dropped(S):
    layer, u = make_layer(), make_input(2, S)
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        layer(forward_ad.make_dual(u, u), inference_params=Cache())


def test_bad_caches():
    layer, u = make_layer(), make_input(2, 5)
    with pytest.raises(ValueError, match="built with layer_idx"):
        make_layer(layer_idx=None)(u, inference_params=Cache())
    with pytest.raises(ValueError, match="state_indices needs a pool"):
        layer(u, inference_params=Cache(state_indices=torch.arange(2, device=DEVICE)))
    with pytest.raises(ValueError, match=r"angle must have shape \(n, H, Na\) = \(2, 2, 8\), got \(3, 2, 8\)"):
        layer(u, inference_params=Cache({0: layer.allocate_inference_cache(3)}))
    with pytest.raises(ValueError, match=r"u must have shape \(B, d_model\)"):
        layer.step(u, *layer.allocate_inference_cache(2))
