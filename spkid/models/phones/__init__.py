"""A phone recognizer and its speaker adaptation: the main experiment of the eigenvoice paper."""
