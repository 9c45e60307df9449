"""The same tiny model on the same rows, here and in TRL, for three steps."""

import pytest
import tiny

pytestmark = pytest.mark.peer

SFT = [{"prompt": f"Q{i}:\n", "completion": "AB" * (i + 1)} for i in range(6)]
DPO = [
    {"prompt": f"Q{i}:\n", "chosen": "AB" * (i + 1), "rejected": "D" * (7 - i)} for i in range(6)
]


@pytest.mark.parametrize(
    ("algorithm", "rows", "options"),
    [("sft", SFT, {}), ("sft", SFT, {"loss_type": "dft"}), ("dpo", DPO, {"beta": 0.3})],
)
def test_loss_and_gradient_norm_equal_trls(train, tmp_path, model_folder, algorithm, rows, options):
    import datasets
    import trl

    options = {**options, "learning_rate": 1e-3, "max_steps": 3}
    ours = train(algorithm, rows, model=model_folder, batch_size=2, **options).metrics
    config = getattr(trl, f"{algorithm.upper()}Config")(
        output_dir=tmp_path / "trl",
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **options,
    )
    trainer = getattr(trl, f"{algorithm.upper()}Trainer")(
        model=str(model_folder), args=config, train_dataset=datasets.Dataset.from_list(rows)
    )
    trainer.train()
    for name in ("loss", "grad_norm", "learning_rate", "num_tokens", "entropy"):
        theirs = [line[name] for line in trainer.state.log_history[:3]]
        tiny.close([line[name] for line in ours], theirs, 1e-5 if name == "learning_rate" else 1e-4)
