# Each target sets up what it needs in .venv. Only Python 3.11 and make are required.
PYTHON ?= $(shell command -v python3.11 || command -v python3)
VENV ?= .venv
BIN := $(VENV)/bin
ARGS ?=
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: train test lint bench learn

train: $(VENV)/.core
	$(BIN)/replayline train $(or $(ARGS),r2d2 --env CartPole-v1)

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# mypy needs the installed shape of the package on disk.
	mkdir -p build/typed/replayline
	ln -sfn $(addprefix ../../../,tables writers pipeline) build/typed/replayline/
	cd build/typed && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml \
		--explicit-package-bases replayline ../../benchmarks

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

learn: $(VENV)/.dev
	$(BIN)/python -m benchmarks.learning $(ARGS)

$(BIN)/pip:
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))' 2>/dev/null || { \
		echo "replayline needs Python 3.11, the last that Reverb supports, and found none." >&2; \
		echo "Install it, or run: make PYTHON=/path/to/python3.11" >&2; exit 1; }
	"$(PYTHON)" -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[atari,acme,minari,video,dev]'
	touch $@ $(VENV)/.core
