"""Frame-level features: augmentation, MFCC, LFCC, PLP and prosody, then deltas, the VAD and CMVN."""
