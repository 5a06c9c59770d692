# Not the latest Python, for which h5py has no build yet.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
# As they were typed: make would otherwise expand a $ in them.
override export CORPUS := $(value CORPUS)
override export KALDI_CHAIN := $(value KALDI_CHAIN)

.PHONY: install demo test lint docs compare bench

install: $(INSTALLED)

# In the default editable mode, a clone named spkid hides the package from Python in the directory above.
$(INSTALLED): setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]' --config-settings editable_mode=compat
	touch $@

demo: $(INSTALLED)
	$(BIN)/python scripts/simulate.py exp/simulated-voices
	$(BIN)/spkid run gmm-svm --corpus exp/simulated-voices --exp exp/demo \
		--set 'description=A demo on simulated voices, not real speech'
	@echo "These metrics are from simulated voices. Open exp/demo/report.html."

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/spkid config --reference > docs/config-reference.md

ROOT := .
include recipes/systems.mk
compare: $(INSTALLED)
	$(BIN)/spkid sweep $(SYSTEMS) --corpus "$${CORPUS:?give CORPUS=/path/to/corpus}" --exp exp/compare $(OPTIONS)

# docs/benchmarks.md says what each part measures, and what KALDI_CHAIN is.
bench: $(INSTALLED)
	$(BIN)/python -m scripts.bench "$${CORPUS:?give CORPUS=/path/to/manifest-of-wav-files.csv}" $(PARTS) \
		$${KALDI_CHAIN:+--kaldi-chain "$$KALDI_CHAIN"}
