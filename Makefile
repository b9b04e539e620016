PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
DOCS := docs
DOCS_READY := .venv-docs/ready
# More processes than a small machine has cores, since the tests often wait.
PYTEST := $(BIN)/python -m pytest -q -n 4 --dist worksteal

.PHONY: demo test test-full lint docs site picture

demo: $(READY)
	$(BIN)/python examples/local.py

test: $(READY)
	$(PYTEST)

# Needs root on Debian or Ubuntu, to install QEMU, Squid and Chromium and to make network namespaces.
test-full: $(READY)
	command -v chromium || (apt-get update && apt-get install -y chromium)
	$(BIN)/python -m tests.clouds.system
	$(PYTEST) -m "not live" --ignore tests/system
	$(PYTEST) -n 2 -m "not live and not two_guests" tests/system
	$(PYTEST) -n 0 -m two_guests tests/system

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python docs/generate.py
	$(MAKE) site

# Any warning, such as a broken link or anchor, fails the build. Each build is a fresh one, since
# Sphinx does not look again at an unchanged page whose link has lost its target.
site: $(DOCS_READY)
	rm -rf $(DOCS)/_build
	.venv-docs/bin/sphinx-build --quiet --fail-on-warning $(DOCS) $(DOCS)/_build/html
	@echo "The manual is in $(DOCS)/_build/html/index.html"

picture: $(READY)
	$(BIN)/python -m tests.clouds gce -- python docs/record_start.py

# An environment apart, since the tests' VMs install whatever .venv holds.
$(DOCS_READY): pyproject.toml | $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-docs
	$(BIN)/uv pip install --quiet --python .venv-docs/bin/python --editable ".[docs]"
	touch $@

$(READY): pyproject.toml
	$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'Python 3.11 or newer is needed: make PYTHON=...')"
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[dev]"
	touch $@
