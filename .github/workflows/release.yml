# docs/releasing.md has the set-up. The repository's id and the branch (v1) come from build.toml.
name: Release

on:
  push:
    tags: ["v1.*"] # builds, tests and uploads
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
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
      - uses: DeterminateSystems/nix-installer-action@ef8a148080ab6020fd15196c2084a2eea5ff2d25
        with:
          extra-conf: ${{ env.NIX_SETTINGS }}
      - name: Build every variant with kernel-builder
        run: |
          nix build --print-build-logs --no-update-lock-file .#bundle
          cp --recursive --dereference --no-preserve=mode result build
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: variants
          path: build
          if-no-files-found: error

  # The files that will be uploaded, under the torch that users install.
  test:
    needs: build
    runs-on: ${{ vars.GPU_RUNNER || 'gpu' }}
    timeout-minutes: 30
    strategy:
      matrix:
        include:
          - { torch: cu126, variants: cu12 }
          - { torch: cu130, variants: cu13 }
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: variants
          path: build
      - uses: astral-sh/setup-uv@c771a70e6277c0a99b617c7a806ffedaca235ff9 # v9.0.0
      - name: Install torch
        env:
          UV_TORCH_BACKEND: ${{ matrix.torch }}
        run: |
          uv venv --python 3.12
          uv pip install torch "$(grep '^kernels==' scripts/requirements.txt)" hypothesis numpy pytest safetensors
      - name: Check the binaries
        run: .venv/bin/python scripts/check_binary.py
      - name: Run kernels_ci on each variant
        env:
          VARIANTS: ${{ matrix.variants }}
        run: |
          # Only Hopper runs the code for sm_90a, and CI without a GPU cannot see it miscompiled.
          .venv/bin/python -c 'import torch; assert torch.cuda.get_device_capability() == (9, 0)'
          for variant in "$PWD"/build/torch*-"$VARIANTS"*; do
            LOCAL_KERNELS=local/mamba3=$variant .venv/bin/python -m pytest -m kernels_ci
          done

  upload:
    needs: test
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
      - uses: DeterminateSystems/nix-installer-action@ef8a148080ab6020fd15196c2084a2eea5ff2d25
        with:
          extra-conf: ${{ env.NIX_SETTINGS }}
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: variants
          path: build
      - name: Upload the variants to v1, and the card to main
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: nix run --inputs-from . kernel-builder#kernel-builder -- upload
