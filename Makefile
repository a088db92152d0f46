PYTHON ?= $(shell for python in python3.12 python3.11 python3; do \
	$$python -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null \
	&& echo $$python && break; done)
DEVICE ?= $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo gpu || echo cpu)

BIN := .venv/bin
INSTALLED := .venv/.installed-$(DEVICE)
PODS := $(CURDIR)/.venv/pods
PROTO := rollserve/proto/rollserve.proto
LOCK := $(BIN)/uv pip compile --quiet --generate-hashes --no-header --no-annotate \
	--python-platform x86_64-manylinux_2_35 pyproject.toml --extra server --extra kube \
	--extra parquet --extra relay
GPU_TESTS := gpu-kernels gpu-models learning $(addprefix agreement-,small small-hybrid small-windows)
THROUGHPUT := $(BIN)/python -m benchmarks.throughput --max-loras 2 --output docs/throughput.json
IMAGE ?= rollserve
BUILDER ?= $(firstword $(foreach each,docker podman buildah,$(shell command -v $(each))) docker)
# An image is for GPUs unless the CPU is asked for, whatever this machine has.
IMAGE_DEVICE := $(if $(filter file,$(origin DEVICE)),gpu,$(DEVICE))
TAG := $(shell sed -n 's/^  tag: //p' helm/rollserve/values.yaml)
ifeq ($(IMAGE_DEVICE),cpu)
TAG := $(TAG:cu126=cpu)
BASE ?= debian:bookworm-slim
endif

.PHONY: install demo metadata test test-cluster test-rest test-kernels test-clients test-gpu gpu-kernels gpu-models learning test-long test-models test-next test-pods chaos lint bench image manifests lock proto

install: $(INSTALLED)

$(BIN)/uv:
	@test -n "$(PYTHON)" || { echo "rollserve needs Python 3.11 or 3.12; set PYTHON"; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

$(INSTALLED): pyproject.toml requirements/$(DEVICE).txt | $(BIN)/uv
	rm -f .venv/.installed-*
	$(BIN)/uv pip sync --quiet --python $(BIN)/python --compile-bytecode --require-hashes \
		requirements/$(DEVICE).txt
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --editable .
	touch $@

demo: install
	$(BIN)/python examples/demo.py

# The tests install the package offline, which takes its dependencies' metadata in uv's cache.
metadata: install
	$(BIN)/uv pip compile --quiet pyproject.toml --extra server --extra cpu \
		--constraint requirements/cpu.txt --override requirements/cpu-overrides.txt > /dev/null

# On tiny models a second thread only spins, and waits for a core that another test has.
test: export OMP_NUM_THREADS = 1
test: metadata
	$(MAKE) --no-print-directory --keep-going --jobs 2 test-cluster test-rest test-kernels

test-cluster:
	$(BIN)/pytest tests/kubernetes tests/integration

# These use the time in which a cluster waits.
test-rest:
	nice -n 5 $(BIN)/pytest -q tests/models tests/patches tests/seam tests/unit

test-kernels:
	nice -n 5 $(BIN)/pytest -q tests/kernels

test-gpu: install
	@test $(DEVICE) = gpu || { echo "This needs a GPU"; exit 1; }
	$(MAKE) --no-print-directory --keep-going --jobs --output-sync $(GPU_TESTS)

gpu-kernels:
	$(BIN)/pytest -q -m "" -n 2 tests/kernels

gpu-models:
	$(BIN)/pytest -q -m "" -n 8 --tb=short -k "not test_a_family_in and not each_tensor" \
		$(patsubst %,tests/models/test_%.py,experts families full_weights hybrid_cache) tests/patches \
		tests/models/test_images.py::test_one_step_takes_many_images_with_and_without_an_adapter

agreement-%:
	$(BIN)/python -m benchmarks.agreement --jobs 3 --shape $*

learning:
	$(BIN)/python -m benchmarks.learning

test-clients: install
	tests/clients/install
	$(BIN)/pytest -m long tests/clients

test-long: metadata
	$(BIN)/pytest -m long -s tests/kernels tests/unit tests/integration/fleet tests/integration/test_*.py

test-pods: install
	@test -x "$(KUBERAY_OPERATOR)" || { echo "Set KUBERAY_OPERATOR to KubeRay's operator binary. \
	docs/kubernetes.md says what else this needs."; exit 1; }
	$(BIN)/python -m tests.support.programs etcd kubelet
	$(MAKE) --no-print-directory $(PODS)/image.tar DEVICE=cpu IMAGE=localhost/rollserve
	CI=true GRPC_DNS_RESOLVER=native tests/pods/enter $(PODS) \
		$(BIN)/pytest -m long -s -x -p no:cacheprovider --basetemp $(PODS)/run tests/pods

$(PODS)/image.tar: Dockerfile requirements/image-cpu.txt $(shell find service -name '*.py')
	$(MAKE) --no-print-directory image
	mkdir -p $(@D) && rm -f $@
	$(BUILDER) $(if $(findstring buildah,$(BUILDER)),push $(IMAGE):$(TAG) docker-archive:$@:,save -o $@ )$(IMAGE):$(TAG)
	chmod a+r $@

test-models: install
	$(BIN)/pytest -m long tests/models tests/patches

# What the newest vLLM, or the release VLLM=, has moved of all that we use.
test-next: install
	rm -rf .venv/next
	$(BIN)/uv pip install --quiet --no-deps --only-binary :all: --target .venv/next \
		--python-platform x86_64-manylinux_2_35 vllm$(if $(VLLM),==$(VLLM))
	@basename .venv/next/vllm-*.dist-info .dist-info
	$(BIN)/python -m tests.seam.moved .venv/next

chaos: install
	$(BIN)/pytest -m long -s tests/integration/chaos

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.front_door
	$(BIN)/python -m benchmarks.routing
	$(BIN)/python -m benchmarks.tail
	$(BIN)/python -m benchmarks.fairness
	$(BIN)/python -m benchmarks.stalls
	$(BIN)/python -m benchmarks.registry
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.timing
	$(BIN)/python -m benchmarks.episodes
ifeq ($(DEVICE),gpu)
	$(THROUGHPUT) episodes+tier-graphs --shape qwen3-4b
	$(THROUGHPUT) batch agent steady+graphs truncated+masks load pushes --kv-cache-gib 12
	$(THROUGHPUT) few+dual reason+dual --kv-cache-gib 12
	$(THROUGHPUT) episodes-32+graphs long-episodes+graphs --shape qwen3.5-4b
	$(THROUGHPUT) half-batch few-agents+python+dual few+dual --shape qwen3.5-4b
	$(THROUGHPUT) batch few-agents+python+dual --shape gemma4-e4b --kv-cache-gib 11
	$(THROUGHPUT) few-agents+dual --shape 35b-a3b --kv-cache-gib 8
	$(THROUGHPUT) batch+routes --shape 35b-a3b --kv-cache-gib 10
	$(BIN)/python -m benchmarks.agreement
	$(BIN)/python -m benchmarks.start
	$(BIN)/python -m benchmarks.reloading
	$(BIN)/python -m benchmarks.full_push
endif
	$(BIN)/python -m benchmarks.chart docs/throughput.json docs/throughput.svg

image:
	$(BUILDER) build --platform linux/amd64 --build-arg DEVICE=$(IMAGE_DEVICE) \
		$(if $(BASE),--build-arg BASE=$(BASE)) $(BUILD_FLAGS) --tag $(IMAGE):$(TAG) .

manifests: install
	$(BIN)/python helm/schema.py helm/rollserve/values.schema.json
	manifests/render manifests

lock: | $(BIN)/uv
	$(LOCK) --group dev --python-version 3.11 --extra cpu \
		--override requirements/cpu-overrides.txt -o requirements/cpu.txt
	$(LOCK) --group dev --python-version 3.11 --extra gpu -o requirements/gpu.txt
	$(LOCK) --extra gpu requirements/image.in --python-version 3.12 -o requirements/image-gpu.txt
	$(LOCK) --extra cpu requirements/image.in --python-version 3.11 \
		--override requirements/cpu-overrides.txt -o requirements/image-cpu.txt

proto: install
	$(BIN)/python -m grpc_tools.protoc -Iservice --python_out=service --pyi_out=service service/$(PROTO)
