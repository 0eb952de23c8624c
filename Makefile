PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo check test test-slow test-full lint docs races clean

demo: $(VENV)/installed
	$(BIN)/veles-lite run digits

check: $(VENV)/installed-dev
	$(BIN)/pytest @tests/check.txt

test: $(VENV)/installed-dev
	$(BIN)/pytest -q -rs -n auto --dist worksteal -m "not slow and not sweep"

test-slow: $(VENV)/installed-dev
	$(BIN)/pytest -q -rs -n auto --dist worksteal -m "slow and not sweep"

test-full: $(VENV)/installed-dev
	$(BIN)/pytest -q -rs -n auto --dist worksteal -m ""

# mypy can't follow setup.cfg's mapping of folders, so it checks an installed copy.
lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --target build/site .
	cd build/site && "$(abspath $(BIN))/mypy" --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p veles_lite

docs: $(VENV)/installed
	rm -rf build
	$(BIN)/pip install --quiet --editable ".[docs]"
	$(BIN)/pip install --quiet --no-deps --target build/site .
	$(BIN)/zensical build --clean --strict

# As in: make races RACES="calls --seed 1"
races: $(VENV)/installed-races
	$(BIN)/python -m benchmarks.races $(RACES)

clean:
	rm -rf $(VENV) build *.egg-info .cache .*_cache

$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-races: $(VENV)/installed
	$(BIN)/pip install --quiet --editable ".[mpi,onnx,plot,races,serve,sklearn,tables,text]"
	touch $@

# Where pycuda can't be built, or NVIDIA has no wheel, the CUDA tests skip and say why.
$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/python tests/cuda_stand_in/build_pycuda.py $(VENV)/wheels & \
		$(BIN)/pip install --quiet --no-compile --editable ".[dev]"; status=$$?; wait; exit $$status
	-$(BIN)/pip install --quiet $(VENV)/wheels/pycuda*.whl
	-$(BIN)/pip install --quiet --upgrade --target $(VENV)/nvrtc-13.0 "nvidia-cuda-nvrtc==13.0.*"
	-$(BIN)/python -m compileall -qq -j 0 $(VENV)/lib  # pip would do it on one core
	touch $@
