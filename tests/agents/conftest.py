import pytest


@pytest.fixture(autouse=True)
def no_model_server_in_the_environment(monkeypatch):
    """A test talks only to the server that it starts."""
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
