# From the repository's root: docker build -f deploy/Dockerfile -t REGISTRY/gpuslice:0.1.0 .
# For both architectures: docker buildx build --platform linux/amd64,linux/arm64 and the same.

# The compiler runs natively whatever the image is for, since it is many times slower when emulated.
FROM --platform=$BUILDPLATFORM rust:1.95-bookworm AS build
ARG TARGETARCH
WORKDIR /source
COPY . .
ENV CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=x86_64-linux-gnu-gcc \
    CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
RUN set -eu; \
    case "$TARGETARCH" in \
      amd64) cpu=x86_64 ;; \
      arm64) cpu=aarch64 ;; \
      *) echo "gpuslice runs on amd64 and arm64, and not on $TARGETARCH" >&2; exit 1 ;; \
    esac; \
    target=$cpu-unknown-linux-gnu; \
    if [ "$cpu" != "$(uname -m)" ]; then \
      apt-get update; \
      apt-get install -y --no-install-recommends "crossbuild-essential-$TARGETARCH"; \
      rustup target add "$target"; \
    fi; \
    cargo build --release --locked --package gpuslice --target "$target"; \
    cp "target/$target/release/gpuslice" /gpuslice

# NVIDIA's libraries need glibc, so the image cannot be a static one.
FROM debian:bookworm-slim
COPY --from=build /gpuslice /usr/bin/gpuslice
COPY LICENSE /usr/share/doc/gpuslice/LICENSE
# These make the NVIDIA container runtime add NVML and every GPU to the container.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NVIDIA_DISABLE_REQUIRE=true
ENTRYPOINT ["gpuslice"]
CMD ["agent"]
