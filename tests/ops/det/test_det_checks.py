"""Bad arguments are refused by name."""

import pytest
import torch

from det_oracle import det

X, ONE = torch.ones(2, 8), torch.ones(1, 1)
BINS, TAGS = STATE = torch.zeros(2, 4, 3, dtype=torch.int64), torch.zeros(2, 4, dtype=torch.int32)

REFUSALS = [
    (TypeError, "x must be a tensor, got list", det.det_gemm, [1.0], X),
    (TypeError, "w must be bfloat16.*got torch.int32", det.det_gemm, X, X.int()),
    (ValueError, r"x must have the axes \(M, K\), got shape \(8,\)", det.det_gemm, X[0], X),
    (ValueError, r"w must have shape \(N, K\) = \(8, 8\), got \(8, 2\)", det.det_gemm_partial, X, X.T),
    (ValueError, "w must be on x's device, cpu, got meta", det.det_gemm, X, X.to("meta")),
    (ValueError, "x must have K ≤ 2", det.det_gemm, ONE.expand(1, 2**40 + 1), ONE.expand(1, 2**40 + 1)),
    (TypeError, "x must be bfloat16.*got torch.int64", det.det_sum, X.long(), 0),
    (TypeError, "dim must be an int, got tuple", det.det_sum, X, (0, 1)),
    (ValueError, "dim must be from -2 to 1.*got 2", det.det_sum, X, 2),
    (ValueError, "x must have at most 2", det.det_sum, ONE.expand(1, 2**30 + 1), 1),
    (TypeError, "states must be an iterable", det.det_combine, None),
    (ValueError, "states must hold at least one", det.det_combine, []),
    (TypeError, r"states\[0\] must be a pair", det.det_combine, STATE),
    (ValueError, r"states\[1\] must be a pair", det.det_combine, [STATE, (BINS,)]),
    (ValueError, r"states\[1\] must have states\[0\]'s shape", det.det_combine, [STATE, (BINS[:1], TAGS[:1])]),
    (ValueError, r"states\[1\] must be on", det.det_combine, [STATE, (BINS.to("meta"), TAGS.to("meta"))]),
    (TypeError, "bins must be int64, got torch.int32", det.det_finalize, TAGS, BINS),
    (ValueError, r"bins must have shape \(\.\.\., 3\) = \(2, 4, 3\)", det.det_finalize, BINS[..., :2], TAGS),
    (ValueError, "tags must be on bins's device", det.det_finalize, BINS, TAGS.to("meta")),
    (TypeError, "tags of state must be int32", det.det_all_reduce, (BINS, TAGS.long())),
    (RuntimeError, "needs a process group", det.det_all_reduce, STATE),
    (ValueError, r"x must have shape \(\.\.\., in_features\) = \(2, 4\)", det.DetLinear(4, 2), X),
    (ValueError, "weight must be on x's device", det.DetLinear(8, 2, device="meta"), X),
    (TypeError, "dtype must be bfloat16", det.DetLinear, 8, 2, False, None, torch.complex64),
]


@pytest.mark.parametrize("refusal", REFUSALS, ids=lambda refusal: refusal[1])
def test_refusals(refusal):
    error, message, function, *arguments = refusal
    with pytest.raises(error, match=message):
        function(*arguments)
