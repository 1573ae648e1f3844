PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
INSTALLED_FOR_DEMO := $(VENV)/.installed-for-demo

# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow lint docs check-wheel check-lowest check-git-install bench

install: $(INSTALLED)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "offline-rl needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev,mlflow,onnx,pettingzoo,postgresql,tensorboard,video,zarr]'
	@touch $@ $(INSTALLED_FOR_DEMO)

$(INSTALLED_FOR_DEMO): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	@touch $@

# d4rl needs an old gym, so the tests that compare with it run it in an environment of its own.
.venv-d4rl:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet gym==0.23.1 h5py tqdm termcolor && $@/bin/pip install --quiet --no-deps d4rl==1.1 || (rm -rf $@; false)

# lerobot pins many packages. It only has to load a dataset here, so it gets just what that imports.
.venv-lerobot:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet torch==2.13.0 'numpy<2.4' 'datasets>=4,<5' 'huggingface-hub<0.36' 'av>=15,<16' accelerate jsonlines pillow \
		&& $@/bin/pip install --quiet --no-deps lerobot==0.4.4 torchvision==0.28.0 || (rm -rf $@; false)

# Each peer pins a gymnasium of its own. RLlib's side starts Ray through our package, whose import needs lazy-loader.
.venv-d3rlpy: PEER = d3rlpy==2.8.1 'gymnasium[mujoco]'
.venv-rllib: PEER = 'ray[rllib]==2.61.*' lazy-loader
.venv-d3rlpy .venv-rllib:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet torch==2.13.0 $(PEER) || (rm -rf $@; false)

demo: $(INSTALLED_FOR_DEMO)
	$(BIN)/offline-rl demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow'

test-slow: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

bench: $(INSTALLED) .venv-d3rlpy .venv-rllib
	$(BIN)/python benchmarks/speed.py

check-wheel:
	PYTHON=$(PYTHON) .ci/check-install wheel

check-lowest:
	PYTHON=$(PYTHON) .ci/check-install lowest

check-git-install:
	PYTHON=$(PYTHON) .ci/check-install git

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
