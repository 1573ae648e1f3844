# From the repository's root:
#   docker build --file docker/Dockerfile --tag offline-rl .
#   docker build --file docker/Dockerfile --tag offline-rl:cuda --build-arg VARIANT=cuda .
ARG VARIANT=cpu

FROM python:3.11-slim-bookworm AS base
ENV PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
# KubeRay's probes call wget. Debian drops old versions, so a pinned one would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

FROM base AS cpu
RUN pip install --no-cache-dir --no-deps --index-url https://download.pytorch.org/whl/cpu torch==2.13.0

FROM base AS cuda
# This build brings its own CUDA libraries. The driver comes from the host.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN pip install --no-cache-dir torch==2.13.0

# hadolint ignore=DL3006
FROM ${VARIANT}
COPY . /source
# constraints.txt pins the versions. ray[default] has the job server that KubeRay submits to.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[onnx,postgresql]' 'ray[default]' \
    && useradd --uid 1000 --create-home offline-rl \
    && install --directory --owner 1000 --group 1000 /data
USER 1000
WORKDIR /data
ENV OFFLINE_RL_HOME=/data RAY_USAGE_STATS_ENABLED=0
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/healthz')"]
CMD ["offline-rl", "serve", "--host", "0.0.0.0", "--port", "8000"]
