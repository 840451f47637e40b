PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
RUNNABLE := .venv/.runnable
REQUIREMENTS := pyproject.toml shim/pyproject.toml constraints.txt

.PHONY: setup quickstart test test-slow test-oldest test-newest lint format docs pins

setup: $(INSTALLED)

$(INSTALLED): $(REQUIREMENTS)
	@echo 'Installing covey, its extras and the test tools in .venv. This takes some minutes.'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]' --editable shim
	touch $@ $(RUNNABLE)

# The extras and the test tools are most of a full install, and the quickstart uses none of them.
$(RUNNABLE): $(REQUIREMENTS)
	@echo 'Installing covey and torch in .venv. This takes a few minutes. `make setup` adds the extras.'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable . --editable shim
	touch $@

quickstart: $(RUNNABLE)
	$(BIN)/covey train quickstart $(ARGS)

# Tiny models gain nothing from threads, so each core runs tests of its own.
test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

test-slow: setup
	$(BIN)/pytest -m slow $(ARGS)

test-oldest test-newest:
	PYTHON=$(PYTHON) tests/versions.sh $(@:test-%=%) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: setup
	$(BIN)/python -m covey.recipe.reference > docs/settings.md

# Torch's build tag and its CUDA libraries are left to pip, so that one file serves every platform.
pins:
	echo '# The versions that development and CI use. `make pins` writes this from the present environment.' > constraints.txt
	$(BIN)/pip freeze --exclude-editable | grep -vE '^(nvidia|cuda)-' | sed 's/+.*//' >> constraints.txt
