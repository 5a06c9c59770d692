"""Decisions: from a trial's score to a log-likelihood ratio, and from a false-accept rate to its threshold.

`decision.decide_trial` makes every decision. It combines:

- `base_threshold`: the model's threshold for the rate, which `rates` parses;
- `calibration`: the log-likelihood ratio, with an offset for the `domain_distance` of `enrollment_quality`;
- `store_offset`: an offset for a channel that the enrolled speakers share;
- `tuning`: the same calibration, fitted by `spkid tune` to the user's own recordings.
"""
