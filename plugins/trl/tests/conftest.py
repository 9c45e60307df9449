import itertools

import pytest

import graftwork_trl as ours


@pytest.fixture
def trainer(tmp_path, model_folder):
    """A trainer of the tiny model, in fp32 and in row order, with a new output_dir."""
    numbers = itertools.count()

    def trainer(name, rows, config=(), **arguments):
        usual = {
            "output_dir": str(tmp_path / f"trl-{next(numbers)}"),
            "bf16": False,
            "per_device_train_batch_size": 2,
            "train_sampling_strategy": "sequential",
            "logging_steps": 1,
            "save_strategy": "no",
        }
        args = getattr(ours, f"{name}Config")(**{**usual, **dict(config)})
        arguments.setdefault("model", str(model_folder))
        return getattr(ours, f"{name}Trainer")(args=args, train_dataset=rows, **arguments)

    return trainer
