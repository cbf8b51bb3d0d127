"""SandboxExecutor, and the parts of it that know smolagents."""
