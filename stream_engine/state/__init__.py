"""What `--state` keeps: checkpoints, where they are stored, and the lock on that place."""

from stream_engine.state.saved import saved_learner

__all__ = ["saved_learner"]
