"""The places where sandboxes run. `base` says what each must provide."""
