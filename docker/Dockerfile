# nccl-bench with NCCL and the RDMA libraries. Build it from the repository's root, on each host:
#   docker build -f docker/Dockerfile -t nccl-bench .
# The flags to run it with come from `nccl-bench env --format docker`: see docs/spark-setup.md.

FROM rust:1.94-bookworm AS build
ARG NCCL=nvidia-nccl-cu13==2.30.7
RUN apt-get update && apt-get install -y --no-install-recommends python3-pip
RUN pip install --no-cache-dir --no-deps --target /wheel "$NCCL"
COPY . /src
RUN cargo install --locked --path /src/nccl-bench --root /out

# The CUDA driver comes from the host through --gpus, so no CUDA image is needed.
FROM ubuntu:24.04
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers iproute2 libibverbs1 perftest \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /wheel/nvidia/nccl /opt/nccl
COPY --from=build /out/bin/nccl-bench /usr/local/bin/
ENV NCCL_HOME=/opt/nccl NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT ["nccl-bench"]
CMD ["doctor"]
