"""Runs an agent's Python in a sandbox."""
