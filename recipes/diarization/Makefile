# Who spoke when: make CORPUS=/path/to/corpus.csv TALKS=/path/to/recordings
include $(dir $(lastword $(MAKEFILE_LIST)))../common.mk
SUFFIX ?= wav
CONFIG ?= gmm-svm
$(call verbatim,TALKS SUFFIX REFERENCE CONFIG)

# For the shell: the experiment's directory, and the model.
NAMED = name=$$(basename "$$CONFIG"); trained=$$EXP/$${name%.*}; \
	model=$$trained.h5; test "$$CONFIG" != pretrained || model=pretrained

.PHONY: all talks model diarize evaluate
all: evaluate

talks:
	@test -n "$$TALKS" || { echo "Name the directory of recordings: make TALKS=/path/to/recordings" >&2; exit 2; }

model:
	$(NAMED); test "$$model" = pretrained || test -e "$$model" || { \
		$(NEEDS_CORPUS); \
		$(SPKID) run "$$CONFIG" --corpus "$$CORPUS" --exp "$$trained" $(OPTIONS) && \
		$(SPKID) export --exp "$$trained" "$$model"; }

diarize: talks model
	rm -f "$$EXP/found.rttm"
	$(NAMED); $(SPKID) diarize "$$model" "$$TALKS"/*."$$SUFFIX" --rttm "$$EXP/found.rttm"

evaluate: diarize
	$(SPKID) evaluate --rttm "$$EXP/found.rttm" --reference "$${REFERENCE:-$$TALKS/reference.rttm}"
