"""Ragged shapes on the CUDA backend, in every kernel: the program that test_sanitizer.py runs."""

from dataclasses import replace
from functools import partial

import torch

import mamba2_problems as ssd
from forms import as_mimo, seq_idx_forward
from harness import BFLOAT16, DEVICE, FLOAT16, STATEFUL, Case, draw, evaluate, keywords, mamba3, outputs, start, tokens
from ragged_mixer import mixer

# Racecheck runs kernels about a hundred times slower, so these are small.
SMALL = replace(STATEFUL, B=1, H=2)
CASES = [
    replace(SMALL, S=1, P=32, N=32, R=1, Na=1),
    replace(SMALL, S=17, P=64, N=128, R=4, Na=32),
    replace(SMALL, S=67, H=3, P=128, N=128, R=2, Na=63, norm=True, rotary="interleaved"),
    replace(SMALL, B=2, S=131, G=2, P=64, N=128, R=1, Na=32, rotary="interleaved", mimo=False),
    replace(SMALL, lengths=(3, 0, 70, 1), P=128, N=32, R=4, Na=7, norm=True),
    Case(lengths=(15, 50), H=3, P=32, N=64, R=2, Na=32, gate=False, skip=False),
    replace(SMALL, S=1031, H=1, P=64, N=128, R=4, Na=32),
    replace(SMALL, lengths=(1100, 0, 5, 333), H=1, P=32, N=64, R=1, Na=16),
]
BAD_OFFSETS = [(0, 70, 3, 40, 74), (0, 3, 3, 73, 10**9), (-(10**9), -1, 0, 50, 60), (74, 0, 74, 0, 74)]


def other_boundaries_and_outputs():
    problem = draw(replace(SMALL, B=2, S=70, P=32, N=32), torch.bfloat16)
    for length in (1, 23):
        seq_idx = (torch.arange(140, device=DEVICE) // length).view(2, 70)
        evaluate(partial(seq_idx_forward, seq_idx, "cuda"), problem)
    problem = draw(Case(S=19, H=2, P=48, N=32, R=3, Na=8), torch.bfloat16)
    del problem.inputs["mimo_o"]
    problem.cotangents["y"] = problem.cotangents["y"][:, :, None].repeat(1, 1, 3, 1, 1)
    evaluate(as_mimo, problem)


def summaries():
    for case in (replace(SMALL, S=300, P=80, N=96, norm=True), replace(SMALL, B=3, S=5, R=1)):
        problem, scan = draw(case, torch.bfloat16), mamba3.ops.scan
        tensors = tuple(map(problem.inputs.get, scan.args.ScanArgs._fields[:15]))
        dense = scan.checks.record(tensors, start(problem), None, "half", 1.0, None)
        seq_idx = (torch.arange(case.B * case.S, device=DEVICE) // 130).view(case.B, -1)
        for args in (dense, dense._replace(seq_idx=seq_idx)):
            scan.backends.final_state(args, "cuda")
            scan.backends.initial_gradient(args, "cuda", problem.cotangents["y"])


def serving():
    indices = torch.tensor([2, -1, 10**9], device=DEVICE)
    for case in (replace(SMALL, B=3, S=2, P=48, N=112, R=3, Na=33, norm=True), replace(SMALL, B=3, S=2, R=1, Na=1)):
        problem = draw(case, torch.bfloat16)
        given = keywords(problem) | {"state_indices": indices, "backend": "cuda"}
        del given["initial_state"], given["return_state"]
        for dtype in (torch.float32, torch.bfloat16):
            pool = start(problem)._replace(ssm=problem.inputs["initial.ssm"].to(dtype))
            mamba3.forward(**given, initial_state=pool, out_state=pool, batch_invariant=True)
            mamba3.step(**tokens(given, 0), state=pool)
        for ssm_dtype in (torch.float32, torch.bfloat16):
            sizes = {axis: getattr(case, axis) for axis in ("H", "P", "N", "R", "Na")}
            pool = mamba3.DelayedPool.zeros(
                3, **sizes, dtype=torch.bfloat16, ssm_dtype=ssm_dtype, window=2, device=DEVICE
            )
            mamba3.forward(**given, initial_state=pool, out_state=pool)
            for accepted in (2, 1, 10**9):
                mamba3.draft(**given, pool=pool, num_accepted=torch.full_like(indices, accepted))
            pool.read()


def fused():
    """Not through a model: racecheck itself fails on cuBLAS's kernels."""
    ops, weight = mamba3.ops, torch.ones(1300, device=DEVICE, requires_grad=True)
    x = torch.ones(3, 1300, device=DEVICE).bfloat16().requires_grad_()
    results = [*ops.add_norm.add_norm(x, x, weight, weight, 1e-5, rms=False, wide=True), ops.swiglu.swiglu(x)]
    inputs = ops.scan_inputs.InputArgs(x, weight[:202], weight[:202], weight[:44], 1e-5, 1e-4)
    sum(y.sum() for y in (*results, *ops.scan_inputs.scan_inputs(inputs))).backward()
    logits, targets = x.detach().new_ones(3, 1304)[:, :1299], torch.tensor([1298, -100, 1299], device=DEVICE)
    mamba3._runtime.compiled.launch("cuda_cross_entropy", logits, logits, targets, weight.new_empty(3), 1.0)
    for size in (5001, 5004):
        mamba3._runtime.compiled.launch("cuda_scale", x, x.new_ones(size), x.new_empty(size), weight.detach()[:1])
    for width in (5, 516):
        rows = x.new_ones(len(targets), width)
        ids = torch.arange(len(rows), device=x.device) // 2
        mamba3._runtime.compiled.launch("cuda_add_rows", x, torch.zeros_like(rows), rows, *ids.sort())
    fields = {"H": 5, "P": 12, "R": 1, "G": 1, "N": 16, "Na": 3, "eps": 1e-5, "A_floor": 1e-4, "chunk_size": 0}
    fields |= {"k_weight": weight[:16], "q_weight": weight[:16], "dt_bias": weight[:5], "D": weight[:5]}
    fields |= dict.fromkeys(("q_bias", "k_bias"), weight[:80].view(5, 1, 16))
    fields |= dict.fromkeys(("mimo_v", "mimo_o", "mimo_z", "norm_weight", "cu_seqlens", "seq_idx"))
    projection = x.flatten()[: 22 * 170].view(2, 11, 170)
    args = ops.mamba3_mixer.MixerArgs(projection, **fields, interleaved=True, batch_invariant=False)
    ops.mamba3_mixer.mix(args).sum().backward()


def small_batches():
    for rows, width, M in ((1, 72, 23), (3, 1096, 90), (11, 2056, 11_001)):
        x, weight = (torch.ones(n, width, dtype=torch.bfloat16, device=DEVICE) for n in (rows, 2 * M))
        mamba3.ops.matvec.norm_linear(x, x.float(), x[0], 1e-5, weight, gated=True, overlaps=True)
        mamba3.ops.sampling.api.likeliest(mamba3.ops.matvec.linear(x, weight, overlaps=True)[:, :M])


def mamba2():
    for case, dtype in (
        (ssd.Case(lengths=(3, 0, 70, 300), H=5, P=80, N=96, gate=True, skip="channel", states=True), torch.bfloat16),
        (ssd.Case(batch=1, S=600, H=1, N=16), torch.float16),
    ):
        ssd.evaluate(mamba3.ssd.mamba_chunk_scan_combined, ssd.draw(case, dtype), backend="cuda")
    for P, N in ((7, 4), (70, 132)):
        state, x, keys = (torch.ones(shape, device=DEVICE) for shape in ((2, 3, P, N), (2, 3, P), (2, 1, N)))
        slots = torch.tensor([1, 2], device=DEVICE)
        mamba3.ssd.selective_state_update(state, x, x, -state[0], keys, keys, state_batch_indices=slots, backend="cuda")


def main():
    for i, case in enumerate(CASES):
        target = (BFLOAT16, FLOAT16)[i % 2]
        problem = draw(case, target.dtype)
        results = [*outputs(target.forward, problem).values(), *evaluate(target.forward, problem).values()]
        assert all(x.cpu().isfinite().all() for x in results), case
    problem = draw(replace(SMALL, lengths=(3, 0, 70, 1)), torch.bfloat16)
    for bad in BAD_OFFSETS:
        cu_seqlens = torch.tensor(bad, dtype=torch.int32, device=DEVICE)
        evaluate(BFLOAT16.forward, problem.with_options(cu_seqlens=cu_seqlens))
        pool, slots = start(problem), torch.tensor([0, -1, -1, -1], device=DEVICE)
        outputs(BFLOAT16.forward, problem.with_options(cu_seqlens=cu_seqlens, out_state=pool, state_indices=slots))
    other_boundaries_and_outputs()
    summaries()
    serving()
    fused()
    small_batches()
    mamba2()
    mixer()
    torch.cuda.synchronize()
    print("ran every case")


if __name__ == "__main__":
    main()
