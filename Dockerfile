# The images of `cargo xtask images`, for macOS and for pipelines that build with an engine:
#   docker build --target webhook --tag gpuclaim-webhook:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
# With a target named, the flags stay off build scripts and macros, which cannot be static.
RUN host="$(rustc --print=host-tuple)" \
    && RUSTFLAGS="-Ctarget-feature=+crt-static --remap-path-prefix=$CARGO_HOME=/cargo --remap-path-prefix=$PWD/target=/target" \
        cargo build --release --locked --target "$host" \
        --package=gpuclaim-webhook --package=gpuclaim-controller --package=gpuclaim-agent \
    && mv "target/$host/release" /built

FROM scratch AS base
LABEL org.opencontainers.image.licenses=Apache-2.0
USER 65532:65532

FROM base AS agent
COPY --from=build /built/gpuclaim-agent /
ENTRYPOINT ["/gpuclaim-agent"]

FROM base AS controller
COPY --from=build /built/gpuclaim-controller /
ENTRYPOINT ["/gpuclaim-controller"]

FROM base AS webhook
COPY --from=build /built/gpuclaim-webhook /
ENTRYPOINT ["/gpuclaim-webhook"]
