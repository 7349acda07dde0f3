# An image for studies on Kubernetes. Build it from the repository's root:
#
#   docker build -f cluster/Dockerfile --target cpu -t REGISTRY/schuss:cpu .
#   docker build -f cluster/Dockerfile --target gpu -t REGISTRY/schuss:gpu .
#
# A study's code is not in it: `schuss k8s launch` sends that.
ARG PYTHON=3.12

FROM python:${PYTHON}-slim AS base
# KubeRay's probes call wget. torch.compile builds its kernels with a C++ compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ git wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 --gid 100 ray
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true
WORKDIR /home/ray

FROM base AS source
COPY pyproject.toml README.md LICENSE /source/
COPY cluster /source/cluster
COPY common /source/common
COPY orchestrator /source/orchestrator
COPY searchers /source/searchers
COPY trainables /source/trainables
RUN pip wheel --no-deps --wheel-dir /wheels /source

# No virtual environment: Ray would copy all of it for each study that has requirements.
FROM base AS cpu
RUN pip install --index-url https://download.pytorch.org/whl/cpu torch
COPY --from=source /wheels /wheels
RUN pip install /wheels/*.whl
USER 1000

# PyPI's torch brings CUDA and NCCL, and the node brings the driver.
FROM base AS gpu
RUN pip install torch
COPY --from=source /wheels /wheels
RUN pip install /wheels/*.whl
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000
