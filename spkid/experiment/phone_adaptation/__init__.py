"""The phone adaptation experiment of the eigenvoice paper."""
