"""Tools, and the agents that hold them."""
