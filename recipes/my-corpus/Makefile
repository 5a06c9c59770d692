# Your own recordings: make CORPUS=/path/to/recordings
include ../stages.mk
