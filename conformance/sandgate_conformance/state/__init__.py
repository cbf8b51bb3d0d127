"""Saving a sandbox's state, and going back to it."""
