"""The calls that the soak test repeats: each kernel family, forward and backward.

A builder draws its inputs on the device and returns a function without arguments, which returns its results by name.
That function reads nothing from the host, and works on a copy of whatever it updates in place. A builder's first three
arguments are the batch, the tokens and the heads, which are all that a machine without a GPU has to shrink.
"""

from functools import partial

import torch
from torch.nn import functional

import harness
import mamba2_problems
from harness import DEVICE, backpropagate, keywords, mamba3, named, offsets, start, token_axis

ssd, mhc, det, ops = mamba3.ssd, mamba3.mhc, mamba3.det, mamba3.ops
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def normal(*shape, dtype=FP32):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def ragged(S, n):
    """The lengths of up to n sequences of S tokens in all. The first two have one token and none."""
    n = min(n, 3 + S // 16)
    cuts = torch.randint(1, S, (n - 3,), generator=torch.Generator().manual_seed(0)).sort().values
    return (1, 0, *cuts.diff(prepend=torch.tensor([1]), append=torch.tensor([S])).tolist())


def numbered(B, S, n):
    """seq_idx, with other boundaries in each row."""
    return mamba2_problems.seq_idx_of(*(ragged(S, n + row) for row in range(B)))


def slots(n):
    """Shuffled slots in a pool of n, the last of them padding."""
    return functional.pad(torch.randperm(n, device=DEVICE)[1:], (0, 1), value=-1)


def trained(function, **inputs):
    """`function` returns its results by name. The call adds the gradients of all `inputs`."""
    cotangents = {name: torch.randn_like(x) for name, x in function(**inputs).items()}

    def call():
        leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
        return backpropagate(function(**leaves), leaves, cotangents)

    return call


def scan_problem(B, S, H, dtype=BF16, sequences=0, states=False, **others):
    sizes = {"B": B, "S": S, "H": H, "N": 128, "Na": 32, "lengths": ragged(S, sequences) if sequences else None}
    case = harness.Case(**sizes | others, initial=states, final=states, decay=0.05)
    return harness.draw(case, dtype, DEVICE).with_options(backend="cuda")


def scan(*sizes, **others):
    return partial(harness.evaluate, mamba3.forward, scan_problem(*sizes, **others))


def unaligned_scan(*sizes, **others):
    problem = scan_problem(*sizes, **others)
    views = {name: harness.unaligned(problem.inputs[name]) for name in "vz"}
    return partial(harness.outputs, mamba3.forward, problem.with_inputs(views))


def summary(*sizes, **others):
    """What one rank of a split scan tells the later ranks, and the earlier ones."""
    problem, backends = scan_problem(*sizes, states=True, **others), mamba3.ops.scan.backends
    tensors = [problem.inputs.get(name) for name in mamba3.ops.scan.args.ScanArgs._fields[:15]]
    args = mamba3.ops.scan.api.record(tuple(tensors), start(problem), None, "half", 1e-5, None, False)
    dy = problem.cotangents["y"]
    return lambda: backends.final_state(args, "cuda")._asdict() | {"dssm": backends.initial_gradient(args, "cuda", dy)}


def prefill(*sizes, **others):
    """The moves out of a pool and back, around a scan that keeps nothing for backward."""
    problem = scan_problem(*sizes, states=True, **others)
    indices = slots(len(problem.inputs["initial.ssm"]))

    def call():
        pool = start(problem)
        pools = {"initial_state": pool, "out_state": pool, "state_indices": indices, "return_state": False}
        return named((mamba3.forward(**keywords(problem) | pools), pool))

    return call


def step(B, S, H, ssm_dtype=FP32, pooled=False, **others):
    problem = scan_problem(B, S, H, states=True, **others)
    problem = problem.with_inputs({"initial.ssm": problem.inputs["initial.ssm"].to(ssm_dtype)})
    given = {name: x for name, x in keywords(problem).items() if name not in ("initial_state", "return_state")}
    given |= {name: x.select(token_axis(name), 0) for name, x in given.items() if token_axis(name)}
    indices = slots(B) if pooled else None

    def call():
        state = start(problem)
        return named((mamba3.step(**given, state=state, state_indices=indices), state))

    return call


def drafts(B, S, H, dtype=BF16, ssm_dtype=FP32, window=8, **others):
    """Into a pool with delayed writes, through drafts of S tokens that fill its ring, and out again."""
    problem = scan_problem(B, S, H, dtype, states=True, **others)
    given = {name: x for name, x in keywords(problem).items() if name not in ("initial_state", "return_state")}
    (_, _, P, N), R, Na = problem.inputs["initial.ssm"].shape, given["q"].shape[2], given["angles"].shape[3]
    sizes = {"H": H, "P": P, "N": N, "R": R, "Na": Na, "dtype": dtype, "ssm_dtype": ssm_dtype, "window": window}
    indices, accepted = slots(B), torch.randint(S // 2 + 1, S + 1, (B,), device=DEVICE)

    def call():
        pool = mamba3.DelayedPool.zeros(B, **sizes, device=DEVICE)
        pool.write(start(problem), backend="cuda")
        ys = [
            mamba3.draft(**given, pool=pool, state_indices=indices, num_accepted=accepted)
            for _ in range(window // S + 2)
        ]
        return named((torch.stack(ys), pool.read(backend="cuda")))

    return call


def early_steps(B, S, H, R):
    """A layer's steps as `generate` takes them, which read the pool before they wait for the projection."""
    options = {"headdim": 64, "is_mimo": R > 1, "layer_idx": 0, "device": DEVICE, "dtype": BF16, "backend": "cuda"}
    layer, u = mamba3.Mamba3(32 * H, **options).requires_grad_(False), normal(B, S, 32 * H, dtype=BF16)

    def call():
        cache = mamba3.Cache({0: layer.allocate_inference_cache(B, delayed_writes=True)})
        cache._reads_early = True
        ys = [layer(u[:, t, None].clone(), inference_params=cache) for t in range(S)]
        return named((torch.cat(ys, dim=1), cache.key_value_memory_dict[0].read()))

    return call


def conv_draft(B, S, H):
    x, state, weight = normal(B, S, 64 * H, dtype=BF16).mT, normal(B * S, 4, 64 * H, dtype=BF16).mT, normal(64 * H, 4)
    slots_of = {"state_indices": slots(B * S).view(B, S), "num_accepted": torch.randint(1, S + 1, (B,), device=DEVICE)}

    def call():
        pool = state.clone()
        return {"y": ssd.causal_conv1d_draft(x, pool, weight, None, "silu", **slots_of, backend="cuda"), "state": pool}

    return call


def mamba2_scan(B, S, H, dtype=BF16, sequences=0, by_seq_idx=0, **others):
    sizes = {"P": 64, "N": 128, "lengths": ragged(S, sequences) if sequences else None}
    problem = mamba2_problems.draw(mamba2_problems.Case(B, S, H, decay=0.05, **sizes | others), dtype, DEVICE)
    options = {"seq_idx": numbered(B, S, by_seq_idx)} if by_seq_idx else {}
    return partial(mamba2_problems.evaluate, ssd.mamba_chunk_scan_combined, problem, backend="cuda", **options)


def state_update(B, S, H, dtype=BF16, state_dtype=FP32, pooled=False, P=64, N=128):
    before, (x, z) = normal(B, H, P, N, dtype=state_dtype), normal(2, B, H, P, dtype=dtype)
    dt, A = normal(B, H, 1).expand(B, H, P), -normal(H, 1, 1).abs().expand(H, P, N)
    given = (x, dt, A, *normal(2, B, 1, N, dtype=dtype), normal(H, P), z, normal(H, 1).expand(H, P), True)
    indices = slots(B) if pooled else None

    def call():
        state = before.clone()
        return {"y": ssd.selective_state_update(state, *given, indices, backend="cuda"), "state": state}

    return call


def conv(B, S, H, channel_last, dtype=BF16, by_seq_idx=0, W=4):
    C, seq_idx = 64 * H, numbered(B, S, by_seq_idx) if by_seq_idx else None
    x = normal(B, S, C, dtype=dtype).mT if channel_last else normal(B, C, S, dtype=dtype)

    def function(**inputs):
        options = {"seq_idx": seq_idx, "return_final_states": True, "activation": "silu", "backend": "cuda"}
        return dict(zip(("y", "final"), ssd.causal_conv1d_fn(**inputs, **options), strict=True))

    return trained(function, x=x, weight=normal(C, W), bias=normal(C), initial_states=normal(B, C, W - 1, dtype=dtype))


def conv_update(B, S, H, L=4, ring=False):
    C = 64 * H
    x, before, weights = normal(B, S, C, dtype=BF16).mT, normal(B, C, L, dtype=BF16), (normal(C, 4), normal(C))
    options = {"cache_seqlens": torch.arange(B, device=DEVICE), "conv_state_indices": slots(B)} if ring else {}

    def call():
        state = before.clone()
        return {"y": ssd.causal_conv1d_update(x, state, *weights, "silu", **options, backend="cuda"), "state": state}

    return call


def gated_norm(B, S, H, dtype=BF16, **options):
    def function(**inputs):
        return {"y": ssd.rmsnorm_fn(**inputs, **options, backend="cuda")}

    x, z = normal(2, B, S, 64 * H, dtype=dtype)
    return trained(function, x=x, z=z, weight=normal(64 * H))


def small_kernels(B, S, H, dtype=BF16, rms=True):
    def function(x, residual, weight, matrix, projected, norm_weights, dt_bias, bias=None):
        normed = ops.add_norm.add_norm(x, residual, weight, bias, 1e-5, rms=rms, wide=True)
        inputs = ops.scan_inputs.scan_inputs(ops.scan_inputs.InputArgs(projected, *norm_weights, dt_bias, 1e-5, 1e-4))
        results = (*normed, ops.swiglu.swiglu(x), ops.swiglu.swiglu_linear(x, matrix), *inputs)
        return dict(zip(("normed", "total", "swiglu", "projected", "k", "q", "dt", "adt"), results, strict=True))

    d = 32 * H
    shapes = {"x": (B, S, d), "weight": (d,), "matrix": (16, d // 2), "norm_weights": (2, 128)}
    shapes |= {"projected": (B, S, 2 * (4 * 128 + H))} | ({} if rms else {"bias": (d,)})
    inputs = {name: normal(*shape, dtype=dtype) for name, shape in shapes.items()}
    return trained(function, **inputs, residual=normal(B, S, d), dt_bias=normal(H))


def mixer(B, S, H, R=1, sequences=0, norm=True):
    """A layer between its projections, which sums the gradient of the angles over the heads."""
    cu_seqlens = offsets(ragged(S, sequences)) if sequences else None
    fixed = {"cu_seqlens": cu_seqlens, "seq_idx": None, "H": H, "P": 64, "R": R, "G": 1, "N": 128, "Na": 32}
    fixed |= {"eps": 1e-5, "A_floor": 1e-4, "interleaved": R == 1, "batch_invariant": False, "chunk_size": 0}
    shapes = {"k_weight": (128,), "q_weight": (128,), "dt_bias": (H,), "D": (H,), "norm_weight": (H, 64)}
    shapes |= dict.fromkeys(("q_bias", "k_bias"), (H, R, 128)) | dict.fromkeys(
        ("mimo_v", "mimo_o", "mimo_z"), (H, R, 64)
    )
    if not norm:  # the published layers, which Hopper's sweeps serve
        for name in ("norm_weight", *(("mimo_v", "mimo_o", "mimo_z") if R == 1 else ())):
            fixed[name] = None
            del shapes[name]
    return trained(
        lambda **inputs: {"y": ops.mamba3_mixer.mix(ops.mamba3_mixer.MixerArgs(**inputs, **fixed))},
        projection=normal(B, S, 131 * H + 256 * R + 32, dtype=BF16),
        **{name: normal(*shape) for name, shape in shapes.items()},
    )


def loss(B, S, H):
    """With a vocabulary of 128 H."""
    targets = torch.randint(128 * H, (B * S,), device=DEVICE)
    targets[::7] = ops.loss.IGNORE
    inputs = {"hidden": normal(B * S, 256, dtype=BF16), "weight": normal(128 * H, 256, dtype=BF16) / 8}
    return trained(lambda hidden, weight: {"total": ops.loss.summed_loss(hidden, weight, targets)}, **inputs)


def stages(B, S, H, P=64, N=64, L=64):
    """The three stages that have gradients."""
    L = min(L, S)
    dA_cumsum, dt = ssd._chunk_cumsum_fwd(normal(B, S, H) - 2, -normal(H).abs(), L, dt_softplus=True)

    def function(x, z, keys, queries, dt, dA_cumsum, D, initial):
        states = ssd.chunk_state(keys, x, dt, dA_cumsum)
        entering, final = ssd.state_passing(states.flatten(3), dA_cumsum[..., -1], initial)
        return {"y": ssd.chunk_scan(keys, queries, x, dt, dA_cumsum, entering.view_as(states), D, z), "final": final}

    (x, z), (keys, queries) = normal(2, B, S, H, P, dtype=BF16), normal(2, B, S, 1, N, dtype=BF16)
    others = {"dt": dt, "dA_cumsum": dA_cumsum, "D": normal(H, P), "initial": normal(B, H, P * N)}
    return trained(function, x=x, z=z, keys=keys, queries=queries, **others)


def packed_stages(B, S, H, sequences, P=64, N=64, L=64):
    """The four stages that give each packed sequence's final state."""
    x, keys, raw, A = normal(B, S, H, P, dtype=BF16), normal(B, S, 1, N, dtype=BF16), normal(B, S, H), -normal(H).abs()
    cu_seqlens, seq_idx = offsets(ragged(S, sequences)), numbered(B, S, sequences)
    L = min(L, S // 2)

    def call():
        dA_cumsum, dt = ssd._chunk_cumsum_fwd(raw, A, L, dt_softplus=True)
        states = ssd._chunk_state_fwd(keys, x, dt, dA_cumsum, seq_idx=seq_idx)
        entering, _ = ssd._state_passing_fwd(states.flatten(3), dA_cumsum[..., -1], seq_idx=seq_idx, chunk_size=L)
        finals = ssd.chunk_state_varlen(keys[0], x[0], dt[0], dA_cumsum[0], cu_seqlens, entering.view_as(states)[0])
        return {"dA_cumsum": dA_cumsum, "dt": dt, "states": states, "entering": entering, "finals": finals}

    return call


def hyper_connections(B, S, H, n=4):
    """A stream is opened, passes one sublayer, and is closed."""
    h, M = 64 * H, n * (n + 2)

    def function(hidden, residual, fn, scale, base, logits):
        x, (post, comb) = mhc.mhc_pre(residual, fn, scale, base)
        stream = mhc.mhc_post(x, mhc.expand_to_mhc(hidden, n), post, comb)
        closed = mhc.mhc_head(stream, fn[:n], scale[:1], base[:n])
        return {"stream": stream, "closed": closed, "sinkhorn": mhc.sinkhorn_normalize(logits)}

    streams = {"hidden": normal(B, S, h, dtype=BF16), "residual": normal(B, S, n, h, dtype=BF16)}
    projection = {"fn": normal(M, n * h) / (n * h) ** 0.5, "scale": 1 + normal(3) / 4, "base": normal(M)}
    return trained(function, **streams, **projection, logits=normal(B, S, n, n))


def hyper_connection(B, S, H, n=4, dtype=BF16):
    """`HyperConnection`'s path, whose backward writes the stream's gradient once."""
    h, M = 64 * H, n * (n + 2)
    options = {"mhc_mult": n, "post_mult_value": 2.0, "sinkhorn_repeat": 10}

    def function(residual, fn, scale, base):
        return {"stream": mamba3.ops.mhc.api.connect(residual, torch.tanh, fn, scale, base, **options)}

    projection = {"fn": normal(M, n * h) / (n * h) ** 0.5, "scale": 1 + normal(3) / 4, "base": normal(M)}
    return trained(function, residual=normal(B, S, n, h, dtype=dtype), **projection)


def reductions(B, S, H):
    """A product of (B, S) and (16 H, S), whole and from two shards, and the sums along both axes."""

    def function(x, w):
        return {"product": det.det_gemm(x, w), "columns": det.det_sum(x, 0), "rows": det.det_sum(x, 1)}

    x, w = normal(B, S), normal(16 * H, S)
    whole, shards = trained(function, x=x, w=w), list(zip(x.chunk(2, 1), w.chunk(2, 1), strict=True))

    def call():
        bins, tags = det.det_combine(det.det_gemm_partial(*shard) for shard in shards)
        return whole() | {"bins": bins, "combined": det.det_finalize(bins, tags)}

    return call


def decoding(B, S, H, dtype=BF16, layers=3, pooled=False):
    """S greedy steps of a whole model, whose kernels overlap each other and reuse each other's memory."""
    sizes = {
        "d_model": 32 * H,
        "n_layer": layers,
        "d_intermediate": 60 * H,
        "vocab_size": 500 * H,
        "tie_embeddings": False,
    }
    config = mamba3.Mamba3Config(**sizes, ssm_cfg={"is_mimo": True, "mimo_rank": 4})
    model, first = mamba3.Mamba3LM(config, DEVICE, dtype), torch.randint(500 * H, (B, 1), device=DEVICE)
    cache = (
        model.allocate_inference_cache(B).at(slots(B))
        if pooled
        else mamba3.nn.generation.kept._own_cache(model, B, S, None)
    )

    @torch.no_grad()
    def call():
        cache.clear()
        logits, token = [], first
        for _ in range(S):
            logits.append(model(token, cache=cache).logits[:, 0])
            token = ops.sampling.api.likeliest(logits[-1])
        return {"logits": torch.cat(logits)}

    return call


# Each call is a builder, its batch, tokens and heads, and its other arguments. An H100 runs 264 of the scan's sweeps at
# once: about that many (sequence, head) pairs fill it, and with far fewer each sequence is cut into segments.
INTERLEAVED = {"rotary": "interleaved"}
SISO_LAYER = {"R": 1, "mimo": False, **INTERLEAVED}  # the options that Hopper has its own sweeps for
CALLS = {
    # At these four a missing fence before a bulk copy changes the gradients of one call in ten, or more.
    "scan-model": (scan, (4, 2048, 64), {}),
    "scan-long": (scan, (1, 16384, 32), {}),
    "scan-siso": (scan, (3, 3001, 24), {"R": 1}),
    "scan-siso-layer": (scan, (8, 1100, 33), SISO_LAYER),
    "scan-siso-layer-cut": (
        scan,
        (1, 8191, 8),
        {"N": 16, "Na": 4, "P": 32, "sequences": 5, "states": True, **SISO_LAYER},
    ),
    "scan-r2-layer": (scan, (2, 3001, 10), {"R": 2, "P": 128, "G": 2, "states": True}),
    "scan-siso-layer-packed": (scan, (1, 8191, 32), {"sequences": 24, **SISO_LAYER}),
    "scan-unaligned": (unaligned_scan, (4, 1030, 31), {}),
    "scan-unaligned-siso": (unaligned_scan, (8, 1100, 31), SISO_LAYER),
    "scan-uneven-rows": (scan, (8, 1023, 30), {}),
    "scan-waves": (scan, (5, 520, 80), {"G": 2, "P": 128}),
    "scan-few-heads": (scan, (1, 8191, 8), {}),
    "scan-full-r1-norm": (scan, (8, 520, 32), {"R": 1, "N": 64, "norm": True, "states": True, **INTERLEAVED}),
    "scan-full-r2-p128": (scan, (8, 300, 16), {"R": 2, "P": 128, "G": 2, "gate": False}),
    "scan-full-r4-packed": (scan, (1, 2048, 32), {"N": 64, "sequences": 40, "states": True}),
    "scan-full-r1-fp16-packed": (scan, (1, 4096, 16), {"dtype": FP16, "R": 1, "P": 128, "sequences": 24}),
    "scan-full-r4-fp16-norm": (scan, (8, 260, 32), {"dtype": FP16, "Na": 64, "norm": True, "states": True}),
    "scan-cut-r2-packed": (scan, (1, 6000, 8), {"R": 2, "N": 64, "sequences": 4, "norm": True, "states": True}),
    "scan-cut-r4-p128": (scan, (1, 4099, 4), {"P": 128, "Na": 64, "states": True, **INTERLEAVED}),
    "scan-cut-r1-fp16": (scan, (1, 8191, 8), {"dtype": FP16, "R": 1, "N": 64, "mimo": False, "states": True}),
    "scan-cut-r2-fp16": (scan, (2, 3001, 6), {"dtype": FP16, "R": 2, "G": 2, "skip": False}),
    "scan-cut-r4-fp16": (scan, (1, 4099, 4), {"dtype": FP16, "P": 128, "N": 64}),
    "scan-full-r4-fp32": (scan, (8, 200, 32), {"dtype": FP32, "states": True}),
    "scan-cut-r1-fp32-norm": (scan, (1, 4099, 8), {"dtype": FP32, "R": 1, "N": 64, "norm": True, **INTERLEAVED}),
    "scan-full-r8": (scan, (8, 130, 32), {"R": 8, "states": True}),
    "scan-cut-r8-fp16-n256": (scan, (1, 1500, 4), {"dtype": FP16, "R": 8, "N": 256, "Na": 72, "sequences": 4}),
    "scan-full-p256-n256-norm": (scan, (8, 200, 8), {"R": 2, "P": 256, "N": 256, "norm": True, "states": True}),
    "summary-full": (summary, (8, 512, 48), {"dtype": FP16, "R": 1}),
    "summary-cut": (summary, (1, 8191, 8), {}),
    "prefill-full": (prefill, (1, 2048, 32), {"sequences": 24}),
    "prefill-cut": (prefill, (3, 3001, 4), {"dtype": FP16, "R": 2}),
    "step-full": (step, (32, 1, 64), {}),
    "step-pool": (step, (32, 1, 32), {"R": 1, "P": 128, "ssm_dtype": BF16, "pooled": True, "norm": True}),
    "step-r8": (step, (16, 1, 32), {"R": 8, "N": 256}),
    "step-lone": (step, (2, 1, 64), {}),
    "drafts-r4": (drafts, (24, 4, 64), {"norm": True}),
    "drafts-r1-steps": (drafts, (24, 1, 64), {"R": 1, "window": 3, "ssm_dtype": BF16, **INTERLEAVED}),
    "drafts-r3-p128": (drafts, (16, 8, 48), {"R": 3, "P": 128, "N": 64}),
    "drafts-fp16": (drafts, (12, 3, 48), {"dtype": FP16, "R": 2, "window": 4}),
    "drafts-early": (early_steps, (16, 10, 64), {"R": 4}),
    "step-small": (step, (2, 1, 24), {"dtype": FP16, "R": 2, "N": 64, **INTERLEAVED}),
    "mamba2-full": (mamba2_scan, (8, 520, 64), {"states": True}),
    "mamba2-full-seq-idx": (mamba2_scan, (4, 1024, 32), {"dtype": FP16, "P": 128, "N": 64, "by_seq_idx": 9}),
    "mamba2-layer-packed": (mamba2_scan, (1, 9001, 12), {"sequences": 6, "states": True}),
    "mamba2-layer": (mamba2_scan, (8, 1023, 60), {}),
    "mamba2-layer-cut": (mamba2_scan, (1, 9001, 30), {"by_seq_idx": 6}),
    "mamba2-cut": (mamba2_scan, (3, 3001, 24), {"gate": True}),
    "mamba2-cut-seq-idx": (mamba2_scan, (1, 8191, 8), {"N": 64, "G": 2, "by_seq_idx": 4, "states": True}),
    "mamba2-cut-packed": (mamba2_scan, (1, 8191, 8), {"dtype": FP16, "sequences": 5, "skip": "channel"}),
    "mamba2-full-n256": (mamba2_scan, (8, 520, 32), {"N": 256, "gate": True}),
    "mamba2-cut-fp32": (mamba2_scan, (1, 4099, 8), {"dtype": FP32, "states": True}),
    "state-update-full": (state_update, (32, 1, 64), {}),
    "state-update-pool": (state_update, (3, 1, 24), {"dtype": FP16, "state_dtype": BF16, "pooled": True}),
    "conv-last-full": (conv, (4, 1024, 68), {"channel_last": True}),
    "conv-last-cut": (conv, (1, 8191, 4), {"channel_last": True, "dtype": FP16, "by_seq_idx": 9, "W": 3}),
    "conv-first-full": (conv, (4, 1024, 68), {"channel_last": False, "dtype": FP16}),
    "conv-first-float32": (conv, (2, 2048, 68), {"channel_last": False, "dtype": FP32}),
    "conv-first-cut": (conv, (1, 8191, 4), {"channel_last": False, "by_seq_idx": 9}),
    "conv-update": (conv_update, (256, 1, 68), {}),
    "conv-update-ring": (conv_update, (64, 3, 68), {"L": 7, "ring": True}),
    "conv-draft": (conv_draft, (64, 4, 68), {}),
    "gated-norm-wide": (gated_norm, (2, 2048, 64), {"norm_before_gate": False}),
    "gated-norm-groups": (gated_norm, (1, 3001, 24), {"dtype": FP16, "group_size": 64}),
    "small-kernels-full": (small_kernels, (4, 1024, 64), {}),
    "small-kernels-few": (small_kernels, (3, 1, 256), {"dtype": FP16, "rms": False}),
    "mixer-siso": (mixer, (4, 1024, 64), {}),
    "mixer-siso-no-norm": (mixer, (4, 1024, 64), {"norm": False}),
    "mixer-mimo-no-norm": (mixer, (1, 3001, 32), {"R": 4, "sequences": 9, "norm": False}),
    "mixer-mimo-packed": (mixer, (1, 3001, 22), {"R": 4, "sequences": 9}),
    "decoding-one": (decoding, (1, 3, 64), {}),
    "decoding-narrow": (decoding, (1, 3, 8), {"layers": 6}),
    "decoding-few": (decoding, (5, 3, 24), {"pooled": True}),
    "decoding-full": (decoding, (16, 3, 64), {}),
    "decoding-fp16": (decoding, (3, 3, 24), {"dtype": FP16}),
    "loss": (loss, (2, 128, 1002), {}),
    # The sizes of a Triton family are alike modulo 16, so that its kernels compile once.
    "stages-full": (stages, (2, 1024, 32), {}),
    "stages-long": (stages, (1, 4096, 32), {"L": 256}),
    "stages-packed": (packed_stages, (1, 4096, 32), {"sequences": 12}),
    "mhc-full": (hyper_connections, (2, 1024, 20), {}),
    "mhc-few": (hyper_connections, (1, 48, 20), {}),
    "mhc-connection-full": (hyper_connection, (2, 1024, 20), {}),
    "mhc-connection-wide": (hyper_connection, (1, 2048, 64), {}),
    "mhc-connection-float32": (hyper_connection, (1, 1000, 20), {"dtype": torch.float32}),
    "mhc-connection-in-place": (hyper_connection, (1, 1000, 20), {"n": 5}),
    "det-full": (reductions, (1024, 2048, 64), {}),
    "det-long": (reductions, (64, 16384, 4), {}),
}


def build(name, tiny=False):
    """The call of that name. A tiny one has a few tokens, and one head for each group."""
    builder, sizes, others = CALLS[name]
    if tiny:
        sizes = map(min, sizes, (2, 18, others.get("G", 1)))
    torch.manual_seed(0)
    return builder(*sizes, **others)
