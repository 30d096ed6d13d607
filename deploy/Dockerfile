# From the repository's root: docker build -f deploy/Dockerfile -t REGISTRY/gpuslice:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package gpuslice

# NVIDIA's libraries need glibc, so the image cannot be a static one.
FROM debian:bookworm-slim
COPY --from=build /source/target/release/gpuslice /usr/bin/gpuslice
COPY LICENSE /usr/share/doc/gpuslice/LICENSE
# These make the NVIDIA container runtime add NVML and every GPU to the container.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NVIDIA_DISABLE_REQUIRE=true
ENTRYPOINT ["gpuslice"]
CMD ["agent"]
