# A devel image, since kernels are compiled at run time.
ARG BASE=nvidia/cuda:12.6.3-devel-ubuntu24.04
FROM $BASE
# The image for the CPU is for development only. `make image DEVICE=cpu` gives it a plain base.
ARG DEVICE=gpu
LABEL org.opencontainers.image.description="rollserve for the $DEVICE"

# KubeRay's probes run bash, wget and grep. Triton needs a C compiler and Python's headers.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ libnuma1 python3-dev python3-venv wget \
        $(test $DEVICE = cpu || echo cuda-compat-13-0) \
    && rm -rf /var/lib/apt/lists/*
# The wheels bring their own CUDA 13. On an older driver, NVIDIA's runtime loads these libraries.
RUN test $DEVICE = cpu || test /usr/local/cuda/compat -ef /usr/local/cuda-13.0/compat \
    || { rm -rf /usr/local/cuda/compat && cp -a /usr/local/cuda-13.0/compat /usr/local/cuda/; }

ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
RUN python3 -m venv $VIRTUAL_ENV && pip install --no-cache-dir uv==0.13.15

COPY requirements/image-$DEVICE.txt /tmp/image.txt
# PyPI's torch needs some of NVIDIA's libraries even on a CPU. The rest go, as do debug symbols.
RUN uv pip install --no-deps --require-hashes --requirements /tmp/image.txt \
    && cd $VIRTUAL_ENV/lib/python3*/site-packages && if [ $DEVICE = cpu ]; then \
        ldd torch/lib/libtorch_global_deps.so torch/lib/libtorch_python.so \
            | grep -o 'lib[^/ ]*\.so' > /tmp/linked \
        && find nvidia -type f | grep -vFf /tmp/linked | xargs rm \
        && rm -r triton/backends/nvidia/bin triton/backends/nvidia/lib \
        && strip --strip-debug vllm/*.so triton/_C/*.so; fi

# vLLM only warns if its native libraries do not load. The driver's own come when a pod starts.
RUN cd $VIRTUAL_ENV/lib/python3*/site-packages && test -n "$(find vllm -name '_C*.so')" \
    && ! LD_LIBRARY_PATH=$(ls -d $PWD/torch/lib $PWD/nvidia/*/lib | paste -sd:) \
        ldd $(find vllm -name '*.so') 2>&1 | grep 'not found' | grep -v 'libcuda\.so'

# Without that file in its home, Ray asks cloud metadata addresses where it runs. A platform that
# assigns its own user puts that in group 0.
RUN useradd --uid 10001 --user-group --create-home rollserve \
    && echo '{}' > /home/rollserve/ray_bootstrap_config.yaml \
    && mkdir -p /home/rollserve/.local/share/rollserve \
    && chown -R 10001:0 /home/rollserve && chmod -R g=u,o+rX /home/rollserve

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
