"""Other ways into the scan, each with the keywords and the results of `forward`."""

from harness import mamba3


def as_mimo(q, k, v, q_bias, k_bias, mimo_v, mimo_o, angles, adt, dt, trap, rotary, return_state, **others):
    assert rotary == "half"
    z, mimo_z, D, weight = (others.pop(name, None) for name in ("z", "mimo_z", "D", "norm_weight"))
    options = {"chunk_size": 16, "rotary_dim_divisor": q.shape[4] // angles.shape[3], "dtype": v.dtype}
    options |= {"fuse_pregate_headwise_rms_norm": weight is not None, "outproj_norm_weight": weight}
    options |= {"outproj_norm_eps": others.pop("norm_eps", 1e-5), "return_state": return_state}
    result = mamba3.mamba3_mimo(
        q, k, v, adt, dt, trap, q_bias, k_bias, mimo_v, mimo_z, mimo_o, angles, D, z, **options | others
    )
    return (result[0], mamba3.State(*result[1:])) if return_state else result


def as_siso(q, k, v, q_bias, k_bias, angles, adt, dt, trap, rotary, return_state, initial_state=None, **others):
    assert rotary == "interleaved"
    initial = initial_state and tuple(initial_state._replace(k=initial_state.k[:, 0]))
    tensors = q[:, :, 0], k[:, :, 0], v, adt, dt, trap, q_bias[:, 0], k_bias[:, 0], angles
    result = mamba3.mamba3_siso_combined(
        *tensors, others.get("D"), others.get("z"), initial, 64, return_state, others.get("cu_seqlens")
    )
    if not return_state:
        return result
    y, angle, ssm, key, value = result
    return y, mamba3.State(angle, ssm, key[:, None], value)


def seq_idx_forward(seq_idx, backend, *, rotary, return_state, initial_state=None, norm_eps=1e-5, **given):
    """`forward` with the boundaries that only the layer takes in public."""
    scan = mamba3.ops.scan
    tensors = tuple(given.get(name) for name in scan.args.ScanArgs._fields[:15])
    args = scan.checks.record(tensors, initial_state, None, rotary, norm_eps, None)._replace(seq_idx=seq_idx)
    y, state = scan.operators.run(args, backend, return_state)
    return (y, state) if return_state else y
