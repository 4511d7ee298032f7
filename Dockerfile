# rlx and its three engines, each in a virtualenv of its own. For fewer: docker build --build-arg ENGINES=vllm .
# The engines compile kernels when they start, so this is CUDA's development image.
FROM nvidia/cuda:13.2.1-devel-ubuntu24.04

RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        bubblewrap git iproute2 libnuma-dev libopenmpi-dev make python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
ENV PIP_NO_CACHE_DIR=1
WORKDIR /opt/rlx

# Before the source, so that an edit does not build them again.
ARG ENGINES="vllm sglang trtllm"
COPY Makefile constraints-gpu.txt ./
COPY scripts/build-engine scripts/find-python scripts/with-cuda-stubs scripts/
RUN make $ENGINES

COPY . .
RUN make install PINS=gpu EXTRAS=megatron,automodel
ENV PATH=/opt/rlx/.venv/bin:$PATH UV_PYTHON_INSTALL_DIR=/opt/python

# KubeRay submits a job through Ray's dashboard, and probes each pod through its agent. The plain package has neither.
RUN pip install --constraint .venv/constraints.txt "ray[default]"

# Megatron needs TransformerEngine for fused layers, grouped GEMM and FP8. Its binding to torch is compiled here, against
# the cuDNN and NCCL that came with torch, since those are the ones that are loaded.
RUN pip install ninja nvidia-cudnn-frontend setuptools wheel \
    && nvidia=$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/nvidia \
    && CPATH=$nvidia/cudnn/include:$nvidia/nccl/include \
        pip install --no-build-isolation --constraint .venv/constraints.txt "transformer-engine[pytorch]"

# Gym needs a newer Python than this system's, which uv fetches. For more packages: --build-arg GYM_PACKAGES=...
ARG GYM_PACKAGES=""
RUN make gym
