"""Export of an experiment as a model file or as Kaldi's files."""
