import pytest
from serving import Endpoint


@pytest.fixture(autouse=True)
def _no_token(monkeypatch):
    monkeypatch.delenv("GRAFTWORK_SERVE_TOKEN", raising=False)


@pytest.fixture
def endpoint():
    """Starts an `Endpoint` with some `slots` open."""
    started = []

    def start(*args, slots=1, **kwargs):
        started.append(Endpoint(*args, **kwargs))
        for _ in range(slots):
            started[-1].open_slot()
        return started[-1]

    yield start
    for own in started:
        own.close()
