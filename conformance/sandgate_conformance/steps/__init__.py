"""A step: its values, output, errors and limits."""
