"""The shapes that are measured, in suites."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Case:
    """One call of `forward` with `z` and `D`, or of Mamba-2's scan with `D`. The defaults are the headline's."""

    B: int = 8
    S: int = 2048
    H: int = 32
    G: int = 1
    P: int = 64
    N: int = 128
    R: int = 4
    Na: int = 32
    dtype: str = "bfloat16"
    sequences: int | None = None  # packed into one row, at random cuts
    norm: bool = False
    shared_angles: bool = False  # a stride-0 view over H
    mamba2: bool = False
    sliced: bool = False  # z, v, k and q are slices of one projection

    @property
    def work(self) -> int:
        """Multiply-adds in the state's updates: the unit in which shapes are compared."""
        return self.B * self.S * self.H * self.R * self.P * self.N

    @property
    def state_sizes(self) -> dict[str, int]:
        """As `State.zeros` takes them."""
        return {"H": self.H, "P": self.P, "N": self.N, "R": self.R, "Na": self.Na}

    def tiny(self) -> "Case":
        """The same kind of call, at a size for a CPU."""
        S = self.S // 256 + 2
        sequences = self.sequences and min(self.sequences, S // 4)
        return replace(self, B=min(self.B, 2), S=S, H=2, G=min(self.G, 2), sequences=sequences)


HEADLINE = Case()
HOST_CASE = Case(B=1, S=16, H=2)

SUITES: dict[str, dict[str, Case]] = {
    "baselines": {
        "headline": HEADLINE,
        "mimo-wide": Case(H=64),
        "mimo-single": Case(B=1),
        "mimo-long": Case(B=1, S=16384),
        "mimo-packed": Case(B=1, S=16384, sequences=32),
        "siso": Case(R=1),
        "siso-long": Case(B=1, S=16384, R=1),
        "mamba2": Case(H=64, R=1, mamba2=True),
        "mamba2-long": Case(B=1, S=16384, R=1, mamba2=True),
    },
    "sizes": {
        "mamba2-float32": Case(H=64, R=1, mamba2=True, dtype="float32"),
        "mamba2-n256": Case(H=64, R=1, N=256, mamba2=True),
        "mamba2-float16": Case(H=64, R=1, mamba2=True, dtype="float16"),
        "float32": Case(dtype="float32"),
        "siso-float32": Case(R=1, dtype="float32"),
        "n256": Case(N=256, Na=64),
        "r8": Case(R=8),
        "siso-small": Case(R=1, P=32, N=16, Na=4),
    },
    "lengths": {f"length-{2**power}": Case(B=1, S=2**power) for power in range(9, 17)},
    "neighbours": {
        "headline": HEADLINE,
        "s2047": Case(S=2047),
        "s2049": Case(S=2049),
        "bh133": Case(B=7, H=19),  # one more than an H100 has multiprocessors
        "g8": Case(G=8),
        "r2": Case(R=2),
        "p128": Case(P=128),
        "n64": Case(N=64),
        "na64": Case(Na=64),
        "norm": Case(norm=True),
        "float16": Case(dtype="float16"),
        "shared-angles": Case(shared_angles=True),
        "sliced": Case(sliced=True),
        "unaligned": Case(H=31, sliced=True),  # an odd number of heads makes the projection's width odd
        "packed-2050": Case(B=1, S=16384, sequences=2050),
    },
}
