"""What goes inside a sandbox."""
