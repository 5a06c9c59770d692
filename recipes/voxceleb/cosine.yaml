description: A network's whole-utterance embeddings, centered and scored by cosine
vector: neural
scorer: cosine
neural:
  whole_utterance: true
evaluate:
  p_target: [0.01, 0.05]
