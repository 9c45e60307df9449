"""`trl.experimental.prm`."""

from graftwork_trl import PRMConfig, PRMTrainer

__all__ = ["PRMConfig", "PRMTrainer"]
