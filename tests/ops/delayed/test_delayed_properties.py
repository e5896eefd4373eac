"""Any mix of prefills, steps, drafts, acceptances and reuse of slots gives the float64 recurrence's result."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from hypothesis import strategies as st
from torch.nn.functional import softplus

from harness import DEVICE, GPU, Case, draw, mamba3, offsets, poisoned, token_axis, tokens, widened
from properties import SCAN_DTYPES, Layouts, assert_accurate, for_all, layouts, shards, with_tail

SEQUENCES = 3  # that the pool has room for
PADDING = None
NAMES = ["q", "k", "v", "z", "angles", "adt", "dt", "trap", "q_bias", "k_bias", "mimo_v", "mimo_o", "mimo_z", "D"]


class Row(NamedTuple):
    sequence: int | None
    length: int
    kept: int  # of a draft's tokens
    fresh: bool  # a prefill starts a new sequence


class Call(NamedTuple):
    kind: str
    rows: tuple
    packed: bool
    tail: int  # tokens past the last offset
    crosses: bool  # it runs on the portable backend, in the pool of either


@dataclass(frozen=True)
class Example:
    case: Case
    mamba2: bool
    dtype: torch.dtype
    window: int
    J: int  # the slots of a sequence, or 0 for indices of one axis
    null_index: int | None
    layouts: Layouts
    calls: tuple


@st.composite
def calls(choose, longest):
    kind = choose(st.sampled_from(["draft", "draft", "draft", "step", "step", "prefill", "clear", "copy"]))
    order = choose(st.permutations([*range(SEQUENCES), PADDING]))[: choose(st.sampled_from([4, 3, 2]))]
    packed, most = kind != "step" and choose(st.booleans()), {"draft": longest, "prefill": 19}.get(kind, 1)
    shared = choose(st.integers(1, most))
    lengths = [choose(st.integers(int(i == 0), most)) if packed else shared for i in range(len(order))]
    rows = [
        Row(x, n, n - choose(st.integers(0, n)), choose(st.booleans())) for x, n in zip(order, lengths, strict=True)
    ]
    return Call(kind, tuple(rows), packed, choose(st.integers(0, 2)) * packed, choose(st.integers(0, 5)) == 5)


@st.composite
def examples(choose):
    mamba2, G, window = choose(st.booleans()), choose(st.integers(1, 2)), choose(st.sampled_from([8, 16, 4, 1, 2, 11]))
    P, N = choose(st.sampled_from([(32, 32), (64, 128), (16, 48), (80, 16), (16, 16)]))
    R = 1 if mamba2 else choose(st.sampled_from([4, 1, 2, 3, 8] if N < 128 else [4, 1]))
    window = min(window, 8) if R * N >= 256 or R == 8 else window  # more would not fit the kernels
    flags = {name: choose(st.booleans()) for name in ("gate", "skip", "mimo", "norm")}
    case = Case(H=G * choose(st.integers(1, 3 if GPU else 1)), G=G, P=P, N=N, R=R, **flags)
    case = replace(case, Na=choose(st.integers(0, N // 2)), rotary=choose(st.sampled_from(["half", "interleaved"])))
    case = replace(case, Na=0, mimo=False, norm=False) if mamba2 else case
    J = choose(st.sampled_from([0, 0, 4]))
    mix = choose(st.lists(calls(min(window, J or 8)), min_size=6, max_size=24 if GPU else 9))
    null_index = choose(st.sampled_from([None, 0]))
    return Example(case, mamba2, choose(SCAN_DTYPES), window, J, null_index, choose(layouts(NAMES)), tuple(mix))


class Server:
    """A pool, and beside it each sequence's state in float64."""

    def __init__(self, backend, example, seed):
        self.backend, self.example, self.seed, case = backend, example, 100 * seed, example.case
        sizes = {axis: getattr(case, axis) for axis in ("H", "P", "N", "R", "Na")} | {"device": DEVICE}
        self.width = example.J or 1
        self.pool = mamba3.DelayedPool.zeros(
            1 + SEQUENCES * self.width, **sizes, dtype=example.dtype, window=example.window
        )
        self.pool.pages[0] = self.pool.marks[0] = -1  # no sequence has this slot
        self.zeros = mamba3.State.zeros(1, **sizes, dtype=torch.float64)
        self.states, self.unsettled = [self.zeros] * SEQUENCES, {}
        problem = draw(replace(case, seed=self.seed), example.dtype)
        self.parameters = {name: x for name, x in problem.inputs.items() if token_axis(name) is None}
        self.options = {"rotary": case.rotary, "norm_eps": case.N * case.R / 16}
        self.A, self.dt_bias = -problem.inputs["dt"][0, :, 0].sqrt(), problem.inputs["trap"][0, :, 0] - 2
        self.got, self.want = [], []

    def slots(self, sequences, every=False):
        padding = -1 if self.example.null_index is None else self.example.null_index
        rows = [[padding if x is PADDING else 1 + x * self.width + j for j in range(self.width)] for x in sequences]
        slots = torch.tensor(rows, device=DEVICE, dtype=torch.int32)
        return slots if every and self.example.J else slots[:, 0]

    def accepted(self, sequences):
        """Past a draft's length keeps it all. With J slots, the first has the mark of a settled sequence."""
        return torch.tensor([self.unsettled.pop(x, 1 if self.example.J else 99) for x in sequences], device=DEVICE)

    def settle(self, sequences):
        if any(x in self.unsettled for x in sequences):
            self.pool.accept(self.accepted(sequences), self.slots(sequences, True), null_index=self.example.null_index)

    def run(self, call):
        sequences = [row.sequence for row in call.rows]
        if call.kind != "draft":
            self.settle(sequences)
        if call.kind in ("clear", "copy"):
            target, source = [*(x for x in sequences if x is not PADDING), None][:2]
            source = source if call.kind == "copy" else None
            for x in self.pool[:2]:
                x[1 + target * self.width] = 0 if source is None else x[1 + source * self.width]
            self.states[target] = self.zeros if source is None else self.states[source]
            return
        self.seed += 1
        lengths = tuple(row.length for row in call.rows)
        shape = {"lengths": lengths} if call.packed else {"B": len(lengths), "S": lengths[0]}
        drawn = draw(replace(self.example.case, seed=self.seed, **shape), self.example.dtype).inputs
        inputs = {"mimo_v": None, "mimo_o": None} | drawn | self.parameters
        y = self.served(
            call, {name: with_tail(x, token_axis(name), call.tail, torch.nan) for name, x in inputs.items()}
        )
        assert y.dtype == self.example.dtype and not y[:, y.shape[1] - call.tail :].any()
        for i, row in enumerate(call.rows):
            b, first = (0, sum(lengths[:i])) if call.packed else (i, 0)
            own = {name: x if token_axis(name) is None else x[b, None] for name, x in inputs.items()}
            self.follow(call.kind, row, tokens(own, slice(first, first + row.length)), y[b, first : first + row.length])

    def served(self, call, inputs):
        example, sequences = self.example, [row.sequence for row in call.rows]
        backend = "portable" if call.crosses else self.backend
        place = {"null_index": example.null_index, "backend": backend}
        packing = {"cu_seqlens": offsets([row.length for row in call.rows])} if call.packed else {}
        place["state_indices"] = self.slots(sequences, call.kind == "draft")
        if call.kind == "draft":
            place["num_accepted"] = self.accepted(sequences)
        continues = torch.tensor([not row.fresh for row in call.rows], device=DEVICE)
        if example.mamba2:
            return self.served_mamba2(call.kind, example.layouts.each(inputs), place, packing, continues)
        given = example.layouts.each(inputs) | self.options | place | packing
        if call.kind == "prefill":
            return mamba3.forward(**given, initial_state=self.pool, out_state=self.pool, has_initial_state=continues)
        if call.kind == "step":
            return mamba3.step(**tokens(given, 0), state=self.pool)[:, None]
        return mamba3.draft(**given, pool=self.pool)

    def served_mamba2(self, kind, inputs, place, packing, continues):
        x, dt, B, C = inputs["v"], inputs["trap"].mT, inputs["k"][:, :, 0], inputs["q"][:, :, 0]
        (_, _, H, P), N, D, z = x.shape, B.shape[3], inputs.get("D"), inputs.get("z")
        if kind == "draft":
            return mamba3.ssd.selective_state_draft(
                self.pool, x, dt, self.A, B, C, D, z, self.dt_bias, True, **place, **packing
            )
        if kind == "step":
            wide = [t if t is None else t[..., None].expand(*t.shape, P) for t in (dt[:, 0], D, self.dt_bias)]
            operands = x[:, 0], wide[0], self.A[:, None, None].expand(H, P, N), B[:, 0], C[:, 0], wide[1]
            others = z if z is None else z[:, 0], wide[2], True, place.pop("state_indices")
            return mamba3.ssd.selective_state_update(self.pool, *operands, *others, **place)[:, None]
        slots = place["state_indices"]
        initial = self.pool.read(**place | {"state_indices": torch.where(continues, slots, -1)}).ssm
        options = {"return_varlen_states" if packing else "return_final_states": True, "state_dtype": torch.float32}
        y, final = mamba3.ssd.mamba_chunk_scan_combined(
            x,
            dt,
            self.A,
            B,
            C,
            64,
            D,
            z,
            self.dt_bias,
            initial,
            dt_softplus=True,
            backend=place["backend"],
            **options,
            **packing,
        )
        self.pool.write(final, **place)
        return y

    def follow(self, kind, row, inputs, y):
        """The same tokens in float64, of which the state takes those that are kept."""
        if row.sequence is PADDING:
            assert not y.any() or (self.example.mamba2 and kind == "prefill")  # that scan knows no slots
            return
        inputs = widened(inputs)
        if self.example.mamba2:
            dt = softplus(inputs["trap"] + self.dt_bias.double()[:, None])
            inputs |= {"dt": dt, "adt": self.A.double()[:, None] * dt, "trap": torch.full_like(dt, torch.inf)}
            inputs |= {name: torch.zeros_like(inputs[name]) for name in ("q_bias", "k_bias")}
        before = self.zeros if kind == "prefill" and row.fresh else self.states[row.sequence]
        scan = partial(mamba3.forward, initial_state=before, return_state=True, backend="portable", **self.options)
        exact, after = scan(**inputs)
        if kind == "draft" and row.length:
            kept = max(row.kept, 1) if self.example.J else row.kept
            after, self.unsettled[row.sequence] = scan(**tokens(inputs, slice(kept)))[1], kept
        elif kind == "draft" and self.example.J:  # a draft of no tokens writes no mark, so the last one stays open
            self.unsettled |= {x: count for x, count in self.before.items() if x == row.sequence}
        self.states[row.sequence] = after
        self.got.append(y.flatten()), self.want.append(exact.flatten())

    def results(self):
        for call in self.example.calls:
            self.before = dict(self.unsettled)
            self.run(call)
        self.settle(range(SEQUENCES))
        assert all((x[0] == -1).all() for x in self.pool[:2])
        state = self.pool.read(self.slots(range(SEQUENCES)), backend=self.backend)
        names = ["ssm"] if self.example.mamba2 else state._fields
        got = {f"state.{name}": getattr(state, name) for name in names}
        want = {f"state.{name}": torch.cat([getattr(x, name) for x in self.states]) for name in names}
        return (got | {"y": torch.cat(self.got)}, want | {"y": torch.cat(self.want)}) if self.got else (got, want)


def check(backend, example):
    with poisoned():
        assert_accurate(lambda seed: Server(backend, example, seed).results(), example.dtype)


@shards
def test_any_mix_of_calls(backend, shard):
    for_all(examples(), check, backend, shard, gpu=240, emulator=25, portable=12)
