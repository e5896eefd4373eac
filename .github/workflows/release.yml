# docs/internals/releasing.md has the set-up. The repository's id and the branch (v1) come from build.toml.
name: Release

on:
  push:
    tags: ["v1.*"] # builds, tests, signs and uploads
  workflow_dispatch: # on a branch, builds and tests only

permissions:
  contents: read

concurrency:
  group: release

env:
  NIX_SETTINGS: |
    extra-substituters = https://huggingface.cachix.org
    extra-trusted-public-keys = huggingface.cachix.org-1:ynTPbLS0W8ofXd9fDjk1KvoFky9K2jhxe6r4nXAkc/o=

jobs:
  build:
    runs-on: ${{ vars.BUILD_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 240
    outputs:
      matrix: ${{ steps.variants.outputs.matrix }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
      - uses: DeterminateSystems/nix-installer-action@ef8a148080ab6020fd15196c2084a2eea5ff2d25
        with:
          extra-conf: ${{ env.NIX_SETTINGS }}
      - name: Build every variant with kernel-builder
        run: |
          nix build --print-build-logs --no-update-lock-file .#bundle
          cp --recursive --dereference --no-preserve=mode result build
      - name: List the variants to test
        id: variants
        run: |
          matrix=$(python3 scripts/matrix.py)
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: variants
          path: build
          if-no-files-found: error

  # Each variant that will be uploaded, under the newest torch for its CUDA version.
  test:
    needs: build
    runs-on: ${{ vars.GPU_RUNNER || 'gpu' }}
    timeout-minutes: 60
    strategy:
      max-parallel: 1 # the soak test needs the card to itself
      matrix:
        include: ${{ fromJSON(needs.build.outputs.matrix) }}
    env:
      LOCAL_KERNELS: local/mamba3=${{ github.workspace }}/build/${{ matrix.variant }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: variants
          path: build
      - uses: astral-sh/setup-uv@c771a70e6277c0a99b617c7a806ffedaca235ff9 # v9.0.0
      - name: Install torch
        env:
          INDEX: https://download.pytorch.org/whl/${{ matrix.torch }}
          PYTHON: ${{ matrix.python }}
        run: |
          uv venv --python "$PYTHON"
          uv pip install --default-index "$INDEX" torch
          uv pip install "$(grep '^kernels==' scripts/requirements.txt)" hypothesis numpy pytest safetensors
      - name: Check the card and the binaries
        if: matrix.torch != 'cpu'
        run: |
          # Only Hopper runs the code for sm_90a, and CI without a GPU cannot see it miscompiled.
          .venv/bin/python -c 'import torch; assert torch.cuda.get_device_capability() == (9, 0)'
          .venv/bin/python scripts/check_binary.py
      - name: Run kernels_ci
        run: .venv/bin/python -m pytest -m kernels_ci
      - name: Run the soak test
        if: matrix.torch != 'cpu'
        run: .venv/bin/python -m pytest -m soak tests/soak

  upload:
    needs: test
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
      id-token: write # this workflow's identity is the signing key
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
      - uses: DeterminateSystems/nix-installer-action@ef8a148080ab6020fd15196c2084a2eea5ff2d25
        with:
          extra-conf: ${{ env.NIX_SETTINGS }}
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: variants
          path: build
      - uses: sigstore/cosign-installer@6f9f17788090df1f26f669e9d70d6ae9567deba6 # v4.1.2
      - name: Sign each variant's metadata, which has the digests of its files
        run: |
          for variant in build/*/; do
            cosign sign-blob --yes --bundle "${variant}metadata.json.sigstore" "${variant}metadata.json"
            cosign verify-blob --bundle "${variant}metadata.json.sigstore" "${variant}metadata.json" \
              --certificate-identity "$GITHUB_SERVER_URL/$GITHUB_WORKFLOW_REF" \
              --certificate-oidc-issuer https://token.actions.githubusercontent.com
          done
      - name: Upload the variants to v1, and the card to main
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: nix run --inputs-from . kernel-builder#kernel-builder -- upload
