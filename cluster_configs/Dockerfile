# The image of every node in a cluster. From the repository's root:
#
#   docker build -f cluster_configs/Dockerfile -t polydomain:0.1.0 .
#
# PyTorch's wheels include CUDA, so the host needs only NVIDIA's driver (580 or later)
# and container toolkit.
FROM python:3.14-slim-trixie

# Ray's launcher needs ssh and rsync, and KubeRay's health checks need wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/polydomain
COPY requirements.txt pyproject.toml README.md ./
# As a constraints file, the lock pins every version without installing the test tools.
# The autoscaler needs the Google API client on GCP.
RUN mkdir platform \
    && pip install --no-cache-dir 'pip>=26.3' \
    && pip install --no-cache-dir -c requirements.txt --only-deps . \
    && pip install --no-cache-dir -c requirements.txt google-api-python-client

COPY platform platform
RUN pip install --no-cache-dir --no-deps .

RUN useradd --create-home --uid 1000 ray
USER ray
WORKDIR /home/ray
# Docker would create the parent of the token's mount point with root as its owner.
RUN mkdir .ray
# `ray up` reads HOME from the image to choose where it mounts the token, and defaults to /root.
# GKE mounts the NVIDIA driver's libraries in /usr/local/nvidia.
ENV HOME=/home/ray \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    MLFLOW_DISABLE_TELEMETRY=true

# With the weights in the image, a new node downloads nothing. To select other weights, or none:
#   --build-arg BACKBONE=dinov2   --build-arg BACKBONE=small
ARG BACKBONE=auto
RUN polydomain download "model.backbone=$BACKBONE"
