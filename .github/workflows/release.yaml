# Untested on GitHub: docs/releasing.md says which steps have run elsewhere.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    # With pipefail.
    shell: bash

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: .ci/run

  compile:
    strategy:
      matrix:
        include:
          - {architecture: amd64, runner: ubuntu-24.04}
          - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    # The plugin needs the glibc that it was linked with, so that must be an old one.
    container: rust:1.95-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - run: cargo xtask dist
      - name: Each program runs, and has the tag's version
        working-directory: target/dist-binaries
        run: |
          for program in gpuclaim-* kubectl-gpu; do
            printed=$("./$program" --version)
            echo "$printed"
            test "v${printed##* }" = "$GITHUB_REF_NAME"
          done
      - uses: actions/upload-artifact@v5
        with:
          name: binaries-${{ matrix.architecture }}
          path: target/dist-binaries
          if-no-files-found: error

  pack:
    needs: compile
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v5
        with:
          # Cargo clones the checkout, which a shallow one does not allow.
          fetch-depth: 0
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: actions/download-artifact@v5
        with:
          pattern: binaries-*
          path: ${{ runner.temp }}
      - run: >-
          cargo xtask dist
          --binaries "$RUNNER_TEMP/binaries-amd64"
          --binaries "$RUNNER_TEMP/binaries-arm64"
          --registry "ghcr.io/${GITHUB_REPOSITORY,,}"
          --download-url "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME"
      - run: cargo xtask dist check
      - uses: actions/upload-artifact@v5
        with:
          name: dist
          path: target/dist
          if-no-files-found: error

  # The only job that may write. It builds nothing, so no dependency's code sees its tokens.
  publish:
    needs: [test, pack]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
      packages: write
      # cosign signs with the workflow's identity, so there is no key to keep.
      id-token: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: dist
      - uses: sigstore/cosign-installer@v4.1.2
      - name: Log in
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          echo "REGISTRY=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_ENV"
          echo "VERSION=${GITHUB_REF_NAME#v}" >> "$GITHUB_ENV"
      - name: Push and sign the images
        run: |
          for archive in *.oci.tar; do
            image="$REGISTRY/${archive%-"$VERSION".oci.tar}"
            skopeo copy --all --preserve-digests --digestfile "$RUNNER_TEMP/digest" \
              "oci-archive:$archive" "docker://$image:$VERSION"
            pushed="$image@$(cat "$RUNNER_TEMP/digest")"
            cosign sign --yes --recursive "$pushed"
            cosign attest --yes --type spdxjson --predicate "gpuclaim-$VERSION.spdx.json" "$pushed"
          done
      - name: Push and sign the charts
        run: |
          for archive in *.tgz; do
            helm push "$archive" "oci://$REGISTRY/charts" 2>&1 | tee "$RUNNER_TEMP/pushed"
            digest=$(sed --quiet 's/^Digest: //p' "$RUNNER_TEMP/pushed")
            cosign sign --yes "$REGISTRY/charts/${archive%-"$VERSION".tgz}@$digest"
          done
      - name: Sign the checksums
        run: cosign sign-blob --yes --bundle SHA256SUMS.sigstore.json SHA256SUMS
      - name: Publish the files
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          prerelease=false
          if [[ $VERSION == *-* ]]; then prerelease=true; fi
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag \
            --generate-notes --prerelease="$prerelease" ./*
