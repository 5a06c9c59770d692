"""The interfaces that every method is built on: settings, the utterance table and the registry."""
