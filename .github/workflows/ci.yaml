name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # The oldest that the workspace supports; a newer clippy may have more to say.
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: .ci/run

  packages:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          # Cargo clones the checkout, which a shallow one does not allow.
          fetch-depth: 0
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo xtask packages

  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: sudo apt-get update && sudo apt-get install --yes umoci
      - run: cargo xtask images --verify
      - run: cargo xtask e2e --cluster kind --images target/images
      - uses: actions/upload-artifact@v5
        if: failure()
        with:
          name: kind-logs
          path: |
            target/e2e
            !target/e2e/*/kubeconfig
