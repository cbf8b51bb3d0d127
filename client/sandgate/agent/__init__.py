"""The CodeAgent that takes the place of smolagents' own."""
