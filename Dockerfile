# Torch's wheels carry the CUDA libraries, and NVIDIA's container runtime brings the driver.
ARG BASE=debian:trixie-slim
FROM ${BASE}

# Triton compiles a small C launcher at run time, hence gcc and the headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates gcc libc6-dev python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 warpdecode \
    && install --directory --owner warpdecode --group warpdecode /cache

# Torch has a layer of its own, so that a change to the source does not fetch it again.
COPY constraints.txt /src/
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint /src/constraints.txt torch
COPY pyproject.toml README.md LICENSE /src/
COPY warpdecode /src/warpdecode
RUN /opt/venv/bin/pip install --no-cache-dir --constraint /src/constraints.txt /src

# With WARPDECODE_DEVICE=cuda, a container without a GPU fails instead of serving from the CPU.
ENV PATH=/opt/venv/bin:$PATH \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    WARPDECODE_DEVICE=cuda \
    WARPDECODE_HOST=0.0.0.0 \
    WARPDECODE_PORT=8000
USER warpdecode
WORKDIR /home/warpdecode
VOLUME /cache
EXPOSE 8000
# The start period covers a first download of the weights.
HEALTHCHECK --interval=15s --timeout=5s --start-period=60m \
    CMD ["python3", "-c", "import httpx, os; httpx.get('http://127.0.0.1:%s/health' % os.environ['WARPDECODE_PORT'], trust_env=False).raise_for_status()"]
ENTRYPOINT ["warpdecode", "serve"]
