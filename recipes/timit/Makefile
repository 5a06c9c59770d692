# TIMIT: make CORPUS=/path/to/TIMIT, or `make eigenvoices CORPUS=...` for the eigenvoice paper's experiment.
include ../stages.mk

.PHONY: eigenvoices
eigenvoices: corpus
	$(SPKID) run eigenvoices-paper.yaml --corpus "$$CORPUS" --exp "$$EXP-eigenvoices" $(OPTIONS)
