"""No credential reaches a run's files or an error."""

import attrs
import pytest

import graftwork as gw

ROWS = [{"prompt": "q", "completion": "a"}]


@attrs.frozen(kw_only=True)
class Options:
    api_key: str = ""
    login: str = attrs.field(default="", repr=False)
    url: str = ""
    stop_token: str = ""


class Service:
    Options = Options

    @gw.hookimpl
    def graftwork_teardown(self):
        pass


def test_only_harmless_values_are_recorded(train, model_folder):
    loading = {"adapter_kwargs": {"token": "SECRET"}, "token": "SECRET", "revision": "main"}
    service = {"api_key": "SECRET", "login": "SECRET", "url": "https://SECRET@host/v1?sig=SECRET"}
    run = train(
        "sft",
        ROWS,
        model=model_folder,
        model_init_kwargs=loading | {"rms_norm_eps": 0.5},
        plugins=[Service()],
        Service=service | {"stop_token": "kept"},
        save_steps=1,
    )
    files = [file for file in run.output_dir.rglob("*") if file.is_file()]
    assert [file for file in files if b"SECRET" in file.read_bytes()] == []
    record = (run.output_dir / "run.json").read_text()
    assert all(text in record for text in ('"revision": "main"', '"rms_norm_eps": 0.5', '"kept"'))


@pytest.mark.parametrize(
    "options",
    [
        {"buffer": "host=h password=SECRET"},
        {"buffer": "me:SECRET@host/database"},
        {"model_init_kwargs": '{"token": "SECRET"'},
        {"model_init_kwargs": {"use_auth_token": "SECRET"}, "model": "./nowhere"},
    ],
)
def test_an_error_does_not_repeat_a_secret(train, options):
    with pytest.raises(gw.GraftworkError) as raised:
        train("grpo", ROWS, reward_funcs=print, **options)
    assert "SECRET" not in str(raised.value)
