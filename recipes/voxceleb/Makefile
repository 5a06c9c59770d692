# VoxCeleb1's trials: make [neural] CORPUS=/path/to/voxceleb1 [BACKGROUND=/path/to/voxceleb2] [TRIALS=list.txt]
CONFIG ?= voxceleb.yaml
DATA = $${BACKGROUND:+--background "$$BACKGROUND"} $${TRIALS:+--trials "$$TRIALS"}
include ../stages.mk
$(call verbatim,BACKGROUND TRIALS LISTS)

# Without TRIALS, `neural` scores Vox1-O, E and H, from the directory LISTS or CORPUS.
BACK_ENDS ?= cosine as-norm qmf plda
OFFICIAL_LISTS = $(foreach name,veri_test2 list_test_all2 list_test_hard2,--trials "$${LISTS:-$$CORPUS}/$(name).txt")
OFFICIAL_NAMES = --set "data.trial_names=[Vox1-O, Vox1-E, Vox1-H]"
.PHONY: neural
neural: corpus
	$(SPKID) sweep $(BACK_ENDS:=.yaml) --corpus "$$CORPUS" --exp "$$EXP-neural" $(DATA) \
		$(if $(value TRIALS),,$(OFFICIAL_LISTS) $(OFFICIAL_NAMES)) $(OPTIONS)
