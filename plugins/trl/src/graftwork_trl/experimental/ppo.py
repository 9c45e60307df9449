"""`trl.experimental.ppo`."""

from graftwork_trl import PPOConfig, PPOTrainer

__all__ = ["PPOConfig", "PPOTrainer"]
