"""What the backends of hosted sandbox services share."""
