"""`trl.experimental.bco`."""

from graftwork_trl import BCOConfig, BCOTrainer

__all__ = ["BCOConfig", "BCOTrainer"]
