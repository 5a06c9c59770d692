# The back end of the model `pretrained`: make CORPUS=libri.csv DIGITS=digits.csv OTHERS=/path/to/manifests
include $(dir $(lastword $(MAKEFILE_LIST)))../common.mk
DIGITS ?=
OTHERS ?=
$(call verbatim,DIGITS)
$(call verbatim,OTHERS)
SCRIPTS := $(ROOT)/recipes/pretrained

.PHONY: all
all: corpus
	mkdir -p "$$EXP/corpora"
	$(PYTHON) $(SCRIPTS)/embed_speech.py "$$EXP/corpora/libri.npz" "$$CORPUS"
	$(PYTHON) $(SCRIPTS)/embed_speech.py "$$EXP/corpora/digits.npz" "$${DIGITS:?Set DIGITS to a second manifest}"
	for name in $${OTHERS:+accents children pins telephone}; do \
	  $(PYTHON) $(SCRIPTS)/embed_speech.py "$$EXP/corpora/$$name.npz" "$$OTHERS/$$name.csv" --all-roles || exit; \
	done
	PYTHONPATH=$(ROOT) $(PYTHON) $(SCRIPTS)/embed_non_speech.py "$$EXP/sounds.npz"
	$(PYTHON) $(SCRIPTS)/fit.py "$$EXP/pretrained.h5" "$$EXP/sounds.npz" "$$EXP"/corpora/*.npz
