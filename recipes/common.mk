# What every recipe starts with. Values reach the shell as variables, so paths may hold any character.
ROOT := $(dir $(lastword $(MAKEFILE_LIST)))..
EXP ?= exp
OPTIONS ?=
GIVEN_CORPUS := $(origin CORPUS)

# Exports each variable as it was typed: make would otherwise expand a $ in it.
verbatim = $(foreach name,$(1),$(eval override export $(name) := $$(value $(name))))
$(call verbatim,CORPUS EXP)

# VENV is absolute or relative to the clone, as for `make install`. The default is .venv, or else PATH.
ifdef VENV
override export VENV_BIN := $(if $(filter /%,$(firstword $(value VENV))),,$(ROOT)/)$(value VENV)/bin
unexport VENV
SPKID ?= "$$VENV_BIN/spkid"
PYTHON ?= "$$VENV_BIN/python"
else
SPKID ?= $(firstword $(wildcard $(ROOT)/.venv/bin/spkid) spkid)
PYTHON ?= $(firstword $(wildcard $(ROOT)/.venv/bin/python) python3)
endif

# The stages share one directory, and each already uses every CPU.
.NOTPARALLEL:
.PHONY: corpus compare
.DEFAULT_GOAL := all

NEEDS_CORPUS = test -n "$$CORPUS" || { echo "Name the data: make CORPUS=/path/to/corpus" >&2; exit 2; }
corpus:
	@$(NEEDS_CORPUS)

# With CORPUS=, it sweeps the SYSTEMS. Without, it takes the finished experiments in EXP and beside it.
include $(ROOT)/recipes/systems.mk
compare:
ifeq ($(GIVEN_CORPUS),command line)
	$(SPKID) sweep $(SYSTEMS) --corpus "$$CORPUS" --exp "$$EXP-compare" $(OPTIONS)
else
	@set --; for directory in "$$EXP" "$$EXP"-* "$$EXP"/* "$$EXP"/*/* "$$EXP"-compare/*; do \
		test ! -f "$$directory/metrics.json" || set -- "$$@" "$$directory"; done; \
	test $$# -gt 0 || { echo "$$EXP has no finished experiment. Run make first, or give CORPUS=." >&2; exit 2; }; \
	$(SPKID) compare "$$@" --out "$$EXP-compare"
endif
