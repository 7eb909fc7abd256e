# Named entities, for LocalAI's filter of personal data and /api/pii/analyze.
name: entities
backend: enginebay-sglang
known_usecases: [token_classify]
parameters:
  model: dslim/bert-base-NER
pii_detection:
  min_score: 0.5
  default_action: mask
