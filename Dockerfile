# rlx and its three engines, each in a virtualenv of its own. For fewer: docker build --build-arg ENGINES=vllm .
# The engines compile kernels when they start, so this is CUDA's development image.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        bubblewrap git iproute2 libnuma-dev libopenmpi-dev make python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
ENV PIP_NO_CACHE_DIR=1
WORKDIR /opt/rlx

# Before the source, so that an edit does not build them again.
ARG ENGINES="vllm sglang trtllm"
COPY Makefile ./
COPY scripts/build-engine scripts/build-gym scripts/
RUN make $ENGINES

COPY . .
RUN make install EXTRAS=megatron,automodel
# Gym needs a newer Python than this system's, which uv fetches.
ENV PATH=/opt/rlx/.venv/bin:$PATH UV_PYTHON_INSTALL_DIR=/opt/python
RUN pip install uv && make gym
