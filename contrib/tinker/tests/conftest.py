import pytest
from tinker_standin import KEY, StandIn

import graftwork as gw


@pytest.fixture(scope="module")
def _tinker_server(model_folder):
    with StandIn(model_folder).serving() as server:
        yield server


@pytest.fixture(autouse=True)
def service(_tinker_server, monkeypatch):
    """For every test, since the SDK would otherwise turn to the hosted service."""
    monkeypatch.setenv("TINKER_BASE_URL", _tinker_server.url)
    monkeypatch.setenv("TINKER_TELEMETRY", "0")
    monkeypatch.setenv("TINKER_API_KEY", KEY)
    monkeypatch.delenv("TINKER_CREDENTIAL_CMD", raising=False)
    _tinker_server.reset()
    return _tinker_server


@pytest.fixture
def remote(model_folder, tmp_path):
    """Like `train`, on the stand-in, and by default in the folder `tmp_path / "remote"`."""

    def remote(algorithm, dataset, **options):
        usual = {"model": str(model_folder), "output_dir": tmp_path / "remote", "shuffle": False}
        usual |= {"learner": "tinker", "use_peft": True, "max_steps": 1, "tinker.timeout": 60}
        options = {name: value for name, value in (usual | options).items() if value is not ...}
        return gw.train(algorithm, dataset=dataset, **options)

    return remote
