# From the repository's root:
#   CPU  docker build -f deploy/Dockerfile -t stream-engine .
#   GPU  docker build -f deploy/Dockerfile -t stream-engine:gpu --build-arg TORCH=cu132 .
FROM python:3.14-slim

# Ray's health probes under KubeRay use wget. tini reaps the workers of a Ray that has ended.
RUN apt-get update && apt-get install -y --no-install-recommends tini wget && rm -rf /var/lib/apt/lists/*

ARG TORCH=cpu
RUN pip install --no-cache-dir --index-url "https://download.pytorch.org/whl/${TORCH}" "torch<2.17" "torchvision<0.30"

COPY pyproject.toml README.md /source/
COPY adapters /source/adapters
COPY sources /source/sources
COPY stream_engine /source/stream_engine
# Ray's "default" extra is the job server that KubeRay submits to.
RUN pip install --no-cache-dir /source "ray[default]" && rm -rf /source

RUN useradd --uid 1000 --create-home engine && install -d -o engine /data
USER 1000
WORKDIR /data
ENV HF_HOME=/data/models
EXPOSE 9108
ENTRYPOINT ["tini", "--"]
CMD ["stream-engine", "--help"]
