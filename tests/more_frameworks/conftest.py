import pytest

from tests.services import ROOT, missing


@pytest.fixture
def python_in(monkeypatch):
    """Gives the Python of an environment in .tools, and keeps its frameworks offline."""
    for name in ("CREWAI_DISABLE_TELEMETRY", "CREWAI_DISABLE_VERSION_CHECK", "CREWAI_TESTING"):
        monkeypatch.setenv(name, "true")
    for name in ("DO_NOT_TRACK", "HF_HUB_OFFLINE"):
        monkeypatch.setenv(name, "1")
    for name in ("LANGCHAIN_TRACING_V2", "LANGSMITH_TRACING"):
        monkeypatch.setenv(name, "false")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")

    def find(environment):
        if not (ROOT / ".tools" / environment / ".ready").exists():
            missing(environment, "run make test-long")
        return ROOT / ".tools" / environment / "bin/python"

    return find
