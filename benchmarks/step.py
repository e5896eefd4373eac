"""Time the decoding kernels, beside vLLM's where it is installed, and measure a bfloat16 state's drift. Needs a GPU."""

import argparse
import functools
import itertools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from harness import meters
from harness.cases import Case
from harness.inputs import make_arguments
from harness.package import DEVICE, load_package

H, P, N = 64, 64, 128
DRAFT = 4
WINDOW = 16  # of vLLM's delayed writes
ROUNDS = 16  # calls on each state in one timing: whole windows of ours and of vLLM's
STATES_BYTES = 2**27  # over twice an H100's L2 cache, as a model's weights and other layers would evict a state
WORKS = {"at once": "One token, written at once", "delayed": "One token, delayed writes", "draft": "A draft of 4"}

Call = Callable[[int], object]  # from the number of the round
Maker = Callable[[], Call]  # a call on a state of its own


def tokens(arguments: dict[str, Any], index: int | slice) -> dict[str, Any]:
    """Some tokens' share of `forward`'s arguments."""
    axes = dict.fromkeys(("q", "k", "v", "z", "angles"), 1) | dict.fromkeys(("adt", "dt", "trap"), 2)
    return arguments | {name: arguments[name][(slice(None),) * axis + (index,)] for name, axis in axes.items()}


def random_state(B: int, R: int, Na: int, ssm_dtype: torch.dtype, delayed: bool) -> Any:
    mamba3, sizes = load_package(), {"H": H, "P": P, "N": N, "R": R, "Na": Na}
    options = {"dtype": torch.bfloat16, "ssm_dtype": ssm_dtype, "device": DEVICE}
    state = mamba3.State.zeros(B, **sizes, **options)
    state.ssm.normal_()
    if not delayed:
        return state
    pool = mamba3.DelayedPool.zeros(B, **sizes, **options)
    pool.write(state)
    return pool


def mamba3_call(work: str, B: int, ssm_dtype: torch.dtype, R: int) -> Maker:
    mamba3, case = load_package(), Case(B=B, S=DRAFT, H=H, R=R)
    arguments = make_arguments(case, DEVICE) | {"backend": "cuda"}
    accepted = torch.full((B,), DRAFT, device=DEVICE)

    def make() -> Call:
        state = random_state(B, R, case.state_sizes["Na"], ssm_dtype, work != "at once")
        if work == "draft":
            return lambda _: mamba3.draft(**arguments, pool=state, num_accepted=accepted)
        return lambda _: mamba3.step(**tokens(arguments, 0), state=state)

    return make


def mamba2_inputs(*batch: int) -> tuple[torch.Tensor, ...]:
    """x, dt, A, B, C, D and dt_bias, with one dt, A and D a head."""
    x, keys = torch.randn(*batch, H, P, device=DEVICE), torch.randn(2, *batch, 1, N, device=DEVICE)
    dt, A = torch.randn(*batch, H, 1, device=DEVICE).bfloat16(), -torch.rand(H, 1, 1, device=DEVICE)
    D, dt_bias = torch.randn(2, H, 1, device=DEVICE).expand(2, H, P)
    return x.bfloat16(), dt.expand(x.shape), A.expand(H, P, N), *keys.bfloat16(), D, dt_bias


def mamba2_call(work: str, B: int, ssm_dtype: torch.dtype) -> Maker:
    ssd, accepted = load_package().ssd, torch.full((B,), DRAFT, device=DEVICE)
    x, dt, A, keys, queries, D, bias = mamba2_inputs(B, DRAFT) if work == "draft" else mamba2_inputs(B)

    def make() -> Call:
        state = random_state(B, 1, 0, ssm_dtype, work != "at once")
        if work == "draft":
            operands = state, x, dt[..., 0], A[:, 0, 0], keys, queries, D, None, bias[:, 0], True
            return lambda _: ssd.selective_state_draft(*operands, num_accepted=accepted, backend="cuda")
        operands = state.ssm if work == "at once" else state, x, dt, A, keys, queries, D, None, bias, True
        return lambda _: ssd.selective_state_update(*operands, backend="cuda")

    return make


@functools.cache
def vllm_kernels() -> tuple[ModuleType, ...]:
    """Its plain kernel and its ReplaySSM, if it is installed."""
    os.environ.update(dict.fromkeys(("VLLM_NO_USAGE_STATS", "VLLM_DO_NOT_TRACK", "DO_NOT_TRACK"), "1"))
    os.environ.update(
        HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"
    )
    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_LOOPBACK_IP="127.0.0.1")
    try:
        from vllm.model_executor.layers.mamba.ops import mamba_ssm, selective_state_update_replayssm_output_only
    except ImportError as error:
        print(f"vLLM's kernels are left out: {error}")
        return ()
    return mamba_ssm, selective_state_update_replayssm_output_only


def vllm_call(work: str, B: int, ssm_dtype: torch.dtype) -> Maker:
    """Its slot 0 is padding, and its draft leaves a state in a slot for each token."""
    (plain, replay), J = vllm_kernels(), DRAFT if work == "draft" else 1
    inputs, slots = mamba2_inputs(B * J), torch.arange(1, B * J + 1, device=DEVICE).int().view(B, J)
    options = {"dt_softplus": True, "state_batch_indices": slots, "out": torch.empty_like(inputs[0])}
    if work == "draft":
        options["cu_seqlens"] = torch.arange(0, B * J + 1, J, device=DEVICE).int()
        options |= {"num_accepted_tokens": slots.new_full((B,), J), "dst_state_batch_indices": slots}
    positions = torch.arange(WINDOW, device=DEVICE).int()[:, None].repeat(1, B)
    flushes = (positions == WINDOW - 1).to(torch.int8)

    def make() -> Call:
        state = torch.randn(B * J + 1, H, P, N, dtype=ssm_dtype, device=DEVICE)
        if work != "delayed":
            return lambda _: plain.selective_state_update(state, *inputs, **options)
        ring = {
            "x_cache": inputs[0].new_zeros(B + 1, H, WINDOW, P),
            "dt_cache": torch.zeros(B + 1, H, WINDOW, device=DEVICE),
            "B_cache": inputs[0].new_zeros(B + 1, 1, WINDOW, N),
            "bc_pre": torch.zeros(B, 1, WINDOW, device=DEVICE),
        }
        update = functools.partial(
            replay.selective_state_update_replayssm_output_only, state, *inputs, **ring, **options
        )
        return lambda i: update(write_pos=positions[i], is_flush=flushes[i], max_cache_len=WINDOW)

    return make


def alone_us(make: Maker) -> float:
    """The mean time of a call's kernels in the profiler, on one state and with nothing before them."""
    call, rounds = make(), itertools.cycle(range(ROUNDS))

    def alone() -> None:
        call(next(rounds))
        torch.cuda.synchronize()

    call(0)
    return 1e3 * sum(meters.kernel_ms(alone, DEVICE, ROUNDS).values())


def call_us(make: Maker, B: int, ssm_dtype: torch.dtype) -> float:
    """The mean of the calls in one CUDA graph, which takes several states in turn."""
    calls = [make() for _ in range(-(-STATES_BYTES // (B * H * P * N * ssm_dtype.itemsize)))]

    def rounds() -> None:
        for i in range(ROUNDS):
            for call in calls:
                call(i)

    for call in calls:
        call(0)
    return 1e3 * meters.graph_ms(rounds, DEVICE) / (ROUNDS * len(calls))


def print_times(batches: list[int], ssm_dtype: torch.dtype, with_vllm: bool, alone: bool) -> None:
    makers: dict[str, Callable[..., Maker]] = {"Mamba-2": mamba2_call, "SISO": functools.partial(mamba3_call, R=1)}
    makers["R = 4"] = functools.partial(mamba3_call, R=4)
    makers |= {"vLLM's Mamba-2": vllm_call} if with_vllm and vllm_kernels() else {}
    print(f"\nµs at B = {' / '.join(map(str, batches))}, with a {str(ssm_dtype).removeprefix('torch.')} state")
    print(f"| Work | {' | '.join(makers)} |\n|---{'|---' * len(makers)}|")
    for work, title in WORKS.items():
        calls = ([(maker(work, B, ssm_dtype), B) for B in batches] for maker in makers.values())
        times = ([alone_us(x) if alone else call_us(x, B, ssm_dtype) for x, B in row] for row in calls)
        print(f"| {title} | {' | '.join(' / '.join(f'{us:.1f}' for us in row) for row in times)} |", flush=True)


def print_drift() -> None:
    mamba3, case = load_package(), Case(B=2, S=4096, H=4)
    arguments = make_arguments(case, DEVICE)
    arguments["adt"] = -1e-3 * (0.5 + torch.rand_like(arguments["adt"]))
    wide = {name: x.double() if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}
    want = mamba3.forward(**wide, backend="portable")[:, -64:]
    steps = [tokens(arguments, t) for t in range(case.S)]
    print(f"\nThe error of the last 64 y, after {case.S} steps with decays near 0.999")
    for kind in (mamba3.State, mamba3.DelayedPool):
        for ssm_dtype in (torch.float32, torch.bfloat16):
            state = kind.zeros(case.B, **case.state_sizes, dtype=torch.bfloat16, ssm_dtype=ssm_dtype, device=DEVICE)
            got = torch.stack([mamba3.step(**token, state=state, backend="cuda") for token in steps][-64:], dim=1)
            print(f"{kind.__name__}, ssm in {ssm_dtype}: {((got - want).norm() / want.norm()).item():.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["float32", "bfloat16", "drift"], help="the default is all")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--no-peer", action="store_true", help="leave vLLM out")
    parser.add_argument("--alone", action="store_true", help="the profiler's time on one state, which L2 may hold")
    args = parser.parse_args()
    if DEVICE.type != "cuda":
        parser.error("there is no GPU")
    if min(args.batches) < 1:
        parser.error(f"--batches must be at least 1, got {min(args.batches)}")
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}; H = {H}, P = {P}, N = {N}")
    for part in args.parts or ["float32", "bfloat16", "drift"]:
        if part == "drift":
            print_drift()
        else:
            print_times(args.batches, getattr(torch, part), not args.no_peer, args.alone)


if __name__ == "__main__":
    main()
