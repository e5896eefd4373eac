import inspect
import subprocess
import sys

import pytest

from harness import mamba3

pytestmark = pytest.mark.kernels_ci


def test_public_names():
    assert sorted(mamba3.__all__) == [
        "Block",
        "Cache",
        "FAKE_OPS",
        "Mamba3",
        "Mamba3Config",
        "Mamba3LM",
        "State",
        "det",
        "distributed",
        "forward",
        "graphs",
        "layers",
        "mamba3_mimo",
        "mamba3_siso_combined",
        "mhc",
        "reference",
        "ssd",
        "step",
    ]
    assert sorted(mamba3.det.__all__) == [
        "DetLinear",
        "det_all_reduce",
        "det_combine",
        "det_finalize",
        "det_gemm",
        "det_gemm_partial",
        "det_sum",
    ]
    assert sorted(mamba3.graphs.__all__) == ["GraphManager", "capture", "default_manager"]
    assert sorted(mamba3.layers.__all__) == [
        "Mamba3",
        "Mamba3Scan",
        "Mamba3Step",
        "causal_conv1d_fn",
        "causal_conv1d_update",
        "mamba_chunk_scan_combined",
        "mamba_split_conv1d_scan_combined",
        "selective_state_update",
    ]
    assert sorted(mamba3.mhc.__all__) == [
        "HyperConnection",
        "HyperHead",
        "expand_to_mhc",
        "mhc_head",
        "mhc_head_ref",
        "mhc_post",
        "mhc_post_ref",
        "mhc_pre",
        "mhc_pre_ref",
        "sinkhorn_normalize",
        "sinkhorn_normalize_ref",
    ]
    assert sorted(mamba3.ssd.__all__) == [
        "_chunk_cumsum_fwd",
        "_chunk_state_fwd",
        "_state_passing_fwd",
        "causal_conv1d_fn",
        "causal_conv1d_update",
        "chunk_scan",
        "chunk_scan_ref",
        "chunk_state",
        "chunk_state_ref",
        "chunk_state_varlen",
        "mamba_chunk_scan",
        "mamba_chunk_scan_combined",
        "mamba_split_conv1d_scan_combined",
        "mamba_split_conv1d_scan_ref",
        "rmsnorm_fn",
        "selective_state_update",
        "ssd_chunk_scan_combined_ref",
        "ssd_selective_scan",
        "state_passing",
        "state_passing_ref",
    ]
    assert mamba3.distributed.__all__ == ["forward"]
    assert mamba3.State._fields == ("angle", "ssm", "k", "v")


def test_reference_takes_the_arguments_of_forward():
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(mamba3.reference.forward) == [p for p in parameters(mamba3.forward) if p[0] != "backend"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("__init__", "config device dtype * mixers backend batch_invariant"),
        ("forward", "input_ids labels cu_seqlens cache * last_only group"),
        ("allocate_inference_cache", "batch_size max_seqlen * ssm_dtype"),
        (
            "generate",
            "input_ids max_new_tokens temperature * top_k top_p generator eos_token_id pad_token_id attention_mask "
            "streamer cuda_graph ssm_dtype",
        ),
        (
            "from_pretrained",
            "path_or_repo_id device dtype * mixers backend batch_invariant revision cache_dir token local_files_only",
        ),
        ("save_pretrained", "path * state_dict"),
    ],
)
def test_the_language_model_keeps_its_signatures(name, expected):
    parameters = [p for p in inspect.signature(getattr(mamba3.Mamba3LM, name)).parameters.values() if p.name != "self"]
    positional, _, keywords = expected.partition("*")
    assert [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY] == positional.split()
    assert [p.name for p in parameters if p.kind is p.KEYWORD_ONLY] == keywords.split()


def test_loading_the_package_imports_nothing_heavy():
    script = "import sys, kernels, torch; known = set(sys.modules); kernels.get_kernel('org/mamba3', version=1)\n"
    script += "print(*set(sys.modules) - known)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert any(name.endswith(".nn.model") for name in imported)
    assert not {"torch._dynamo", "safetensors", "triton", "transformers"} & set(imported)
