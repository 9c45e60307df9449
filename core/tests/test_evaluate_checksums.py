"""`evaluate` verifies only the files of a checkpoint that it loads, and when it loads them."""

import shutil

import pytest

import graftwork as gw
from graftwork.run_folder import manifest

ROWS = [{"prompt": "q", "chosen": "a", "rejected": "b"}]


@pytest.fixture(scope="module")
def trained(model_folder, tmp_path_factory):
    options = {"max_steps": 2, "save_steps": 1, "sync_ref_model": True, "precision": "fp32"}
    folder = tmp_path_factory.mktemp("trained")
    return gw.train(
        "dpo", model=model_folder, dataset=ROWS, output_dir=folder, **options
    ).output_dir


def test_no_optimiser_state_is_read_and_no_checkpoint_before_its_turn(trained, monkeypatch, capsys):
    read, checksum = {}, manifest._checksum

    def noting(path):
        read[path.relative_to(trained).as_posix()] = capsys.readouterr().err
        return checksum(path)

    monkeypatch.setattr(manifest, "_checksum", noting)
    monkeypatch.setattr(manifest, "_THREADS", 1)
    gw.evaluate("sft", model=trained, dataset=ROWS, checkpoints=True)
    assert "checkpoint-1/model.safetensors" in read
    assert not [name for name in read if "training" in name]
    assert "of step 1" in next(iter(read.values()))


@pytest.mark.parametrize("name", ["model.safetensors", "training.safetensors", "state.json"])
def test_damage_to_what_is_loaded_is_refused(trained, tmp_path, name):
    """The synced reference is in training.safetensors."""
    path = shutil.copytree(trained, tmp_path / "run") / "checkpoint-1" / name
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    with pytest.raises(gw.OptionError, match=f"checkpoint-1/{name} is damaged.*checksum"):
        gw.evaluate("dpo", model=tmp_path / "run", dataset=ROWS, checkpoints=True)


def test_a_cut_file_is_found_before_anything_is_evaluated(trained, tmp_path, capsys):
    (shutil.copytree(trained, tmp_path / "run") / "checkpoint-2/model.safetensors").write_text("")
    with pytest.raises(gw.OptionError, match="wrong size"):
        gw.evaluate("sft", model=tmp_path / "run", dataset=ROWS, checkpoints=True)
    assert "Evaluating" not in capsys.readouterr().err
