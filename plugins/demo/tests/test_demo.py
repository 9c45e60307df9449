import json
import re

from graftwork.cli.main import main
from graftwork_demo._task import exact, make_rows


def test_answers_are_right_and_held_out_numbers_are_never_trained():
    rows = [row for part in make_rows(0, 500, 500) for row in part]
    numbers = [frozenset(map(int, re.findall(r"\d+", row["prompt"]))) for row in rows]
    assert len(set(numbers)) == 1000
    assert [int(row["answer"]) for row in rows] == list(map(max, numbers))


def test_only_the_bare_number_is_rewarded():
    completions = [[{"content": text}] for text in ("42", " 42\n", "420", "It is 42")]
    assert exact(completions, ["42"] * 4) == [1, 1, 0, 0]


def test_the_command_runs_both_stages_and_scores_each(model_folder, tmp_path, capsys):
    assert main(["demo", "--model", str(model_folder), "--output_dir", str(tmp_path)]) == 0
    titles = re.findall(r"(.*): \d+ of 100 held-out", capsys.readouterr().out)
    assert titles == ["Before training", "After SFT", "After GRPO"]
    record = json.loads((tmp_path / "grpo/run.json").read_text())
    assert (record["status"], record["options"]["model"]) == ("finished", str(tmp_path / "sft"))


def test_a_model_that_cannot_be_had_is_explained(capsys):
    assert main(["demo", "--model", "no/such"]) == 2
    assert "give --model a folder" in capsys.readouterr().err
