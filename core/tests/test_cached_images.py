"""A dropped row keeps a dataset out of the token cache only if it has an image."""

import pytest
import towers

import graftwork as gw
from graftwork.data import spool
from graftwork.data.cache_key import NotCacheableError, parser_key

QA = {"prompt": "What?", "completion": "yes"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return towers.save_seeing("smolvlm", tmp_path_factory.mktemp("seeing"))


@pytest.mark.needs("vision")
@pytest.mark.parametrize("has_image", [False, True])
def test_only_a_dropped_image_stops_the_caching(model, tmp_path, monkeypatch, has_image):
    monkeypatch.setenv("GRAFTWORK_CACHE", str(tmp_path))
    monkeypatch.setattr(spool, "CHUNK_BYTES", 1)
    towers.picture(0).save(path := tmp_path / "a.png")
    long = {**QA, "prompt": "What? " * 99, "image": str(path) if has_image else None}
    found = gw.inspect("sft", model=model, dataset=[*[QA] * 9, long], max_length=64)
    assert len(list(found)) == 9
    assert bool([*tmp_path.rglob("*.rows")]) != has_image


def test_a_parser_that_reads_images_itself_is_not_cached():
    with pytest.raises(NotCacheableError, match="reads images"):
        parser_key(lambda row, encoder: encoder.read_image(row.columns["photo"]), None)
