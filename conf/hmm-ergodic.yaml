description: An ergodic HMM adapted to each speaker, for free text
scorer: hmm-ergodic
