"""`trl.experimental.kto`."""

from graftwork_trl import KTOConfig, KTOTrainer

__all__ = ["KTOConfig", "KTOTrainer"]
