# The default calibration of a trained model's thresholds: make CORPUS=/path/to/librispeech.csv
include $(dir $(lastword $(MAKEFILE_LIST)))../common.mk
SCRIPTS := $(ROOT)/recipes/thresholds
MODELS := gmm-svm gmm-ubm best small few-speakers
ARGUMENTS_small := gmm-svm --set ubm.gaussians=32
ARGUMENTS_few-speakers := gmm-svm --set calibration.folds=4
CORPUS_few-speakers := $$EXP/few-speakers.csv

.PHONY: all subset $(MODELS)
all: $(MODELS)
	$(PYTHON) $(SCRIPTS)/fit_defaults.py "$$EXP/default_calibration.json" \
		$(foreach model,$(MODELS),"$$EXP/$(model).h5")

subset: corpus
	mkdir -p "$$EXP"
	$(PYTHON) $(SCRIPTS)/select_speakers.py "$(CORPUS_few-speakers)" "$$CORPUS" 12

$(MODELS): subset
	$(SPKID) run $(or $(ARGUMENTS_$@),$@) --corpus "$(or $(CORPUS_$@),$$CORPUS)" --exp "$$EXP/$@" \
		--cache "$$EXP/cache" $(OPTIONS)
	$(SPKID) export --exp "$$EXP/$@" "$$EXP/$@.h5"
