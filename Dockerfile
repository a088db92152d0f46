# A devel image, since kernels are compiled at run time.
ARG BASE=nvidia/cuda:12.6.3-devel-ubuntu24.04
FROM $BASE

# KubeRay's probes run bash, wget and grep. Triton needs a C compiler and Python's headers.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ python3.12-dev python3.12-venv wget cuda-compat-13-0 \
    && rm -rf /var/lib/apt/lists/*
# The wheels bring their own CUDA 13. On an older driver, NVIDIA's runtime loads these libraries.
RUN test /usr/local/cuda/compat -ef /usr/local/cuda-13.0/compat \
    || { rm -rf /usr/local/cuda/compat && cp -a /usr/local/cuda-13.0/compat /usr/local/cuda/; }

ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
RUN python3.12 -m venv $VIRTUAL_ENV && pip install --no-cache-dir uv==0.13.15

COPY requirements/image.txt /tmp/
RUN uv pip install --no-deps --require-hashes --requirements /tmp/image.txt

# Without that file in its home, Ray asks cloud metadata addresses where it runs. A platform that
# assigns its own user puts that in group 0.
RUN useradd --uid 10001 --user-group --create-home rollserve \
    && echo '{}' > /home/rollserve/ray_bootstrap_config.yaml \
    && mkdir -p /home/rollserve/.local/share/rollserve \
    && chown -R 10001:0 /home/rollserve && chmod -R g=u /home/rollserve

COPY pyproject.toml README.md LICENSE /tmp/project/
COPY service /tmp/project/service
RUN uv pip install --no-deps --no-build-isolation /tmp/project \
    && python -c "import rollserve.fleet.app, rollserve.engine.engine"

USER 10001:10001
WORKDIR /home/rollserve
ENV HOME=/home/rollserve USER=rollserve RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1
# The default store. In the container's own layer, it would go with the container.
VOLUME /home/rollserve/.local/share/rollserve
EXPOSE 8000 9000
ENTRYPOINT []
CMD ["rollserve", "serve", "--host", "0.0.0.0"]
