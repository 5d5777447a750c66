# From the repository's root:
#   docker build -f infra/Dockerfile -t faultline:cpu .
#   docker build -f infra/Dockerfile -t faultline:cuda --build-arg TORCH=cu132 .
# torch's wheels bring CUDA's libraries, so both images start from the same base.
FROM python:3.14-slim-bookworm
ARG TORCH=cpu

# KubeRay's readiness probe for workers calls wget. On CUDA, runtime.compile needs a compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget $([ "$TORCH" = cpu ] || echo g++) \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --compile-bytecode --torch-backend "$TORCH" \
        /source psycopg2-binary

RUN useradd --create-home --uid 1000 faultline
USER 1000
WORKDIR /home/faultline
COPY jobs jobs
# The spool of online results. A volume that is mounted here inherits its owner.
RUN mkdir -p .local/state
# Ray probes cloud metadata addresses unless this file exists.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    MLFLOW_DISABLE_TELEMETRY=true \
    HF_HUB_DISABLE_TELEMETRY=1 \
    ORT_DISABLE_TELEMETRY=1 \
    OPENVINO_TELEMETRY_OPTOUT=1 \
    RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 \
    RAY_AUTH_MODE=token \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["faultline", "--help"]
