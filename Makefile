# Every target sets up its environment first. Pass flags as ARGS, for example: make train ARGS="--task secret"
PYTHON ?= python3
BIN := .venv/bin
# Without an NVIDIA driver, the release of torch that the CPU figures were measured with.
TORCH ?= $(if $(shell command -v nvidia-smi),torch,torch==2.13.0)
BUILD_INPUTS := pyproject.toml $(wildcard csrc/* csrc/*/*)

.PHONY: install train study test test-quick sweep sim sim-short test-wheel test-oldest lint dist bench gpu-check

install: .venv/installed

.venv/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev,bench]"
	touch $@

train: install
	$(BIN)/python train.py $(ARGS)

# GRPO comes first, as each task's baseline. A recipe that is named twice keeps its first place.
STUDY ?= $(sort $(wildcard recipes/study/*grpo*.toml)) $(sort $(wildcard recipes/study/*.toml))

study: install
	$(BIN)/binac compare $(STUDY) --out runs/study $(ARGS)

test: install
	$(BIN)/pytest -n 2 $(ARGS)

# Without the compilers, the Triton interpreter, the benchmarks and the runs that are killed or span processes.
QUICK := api comparison data engine environments inference methods model rewards rollout tasks test_docs.py test_layers.py \
  $(addprefix kernels/test_,cpu.py forest.py head_native.py tree_attention_native.py)

test-quick: install
	$(BIN)/pytest -n 2 $(addprefix tests/,$(QUICK)) $(ARGS)

# Every model type of transformers on the general decoder, against transformers + PEFT.
sweep: install
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/sweep/every_type.py $(ARGS)

# The CUDA code path, on a simulated device. The padding keeps malloc from giving back each of the interpreter's tiles.
SIM := MALLOC_TOP_PAD_=268435456 OMP_NUM_THREADS=1 $(BIN)/pytest --sim -n 2 --dist loadfile

sim: install
	$(SIM) tests/sim $(ARGS)

# Hopper has tiles of its own, and the 4090's are those of every other card.
sim-short: install
	$(SIM) --card h100 tests/sim -m "not large" -k "short or not test_training" $(ARGS)
	$(SIM) --card 4090 tests/sim/test_training.py tests/kernels -m "(gpu or sim) and not large" \
	  -k "scope_all or not test_training" $(ARGS)

test-wheel: install
	$(BIN)/pytest tests/wheel_check.py $(ARGS)

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest -n 2 $(ARGS)

# Each lower bound in pyproject.toml becomes a pin, for the build too.
.venv-oldest/installed: PINS := .venv-oldest/pins.txt
.venv-oldest/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv --clear .venv-oldest
	grep -oE '[a-z0-9-]+(\[[a-z]+\])?>=[0-9.]+' pyproject.toml | sed -E 's/(\[.*\])?>=/==/' > $(PINS)
	.venv-oldest/bin/pip install --quiet uv
	.venv-oldest/bin/uv pip install --quiet --python .venv-oldest --constraint $(PINS) --build-constraint $(PINS) \
	  --editable ".[dev,bench]"
	touch $@

dist: install
	$(BIN)/python -m build

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/pytest bench/ $(ARGS)

# GPU_PYTHON names an existing environment's Python, in which nothing is installed. PARTS picks some of the parts.
GPU_PYTHON ?= $(BIN)/python

gpu-check: $(if $(filter file,$(origin GPU_PYTHON)),install)
	$(GPU_PYTHON) -m bench.gpu_check $(PARTS) $(ARGS)
