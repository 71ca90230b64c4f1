"""Learners and the parts they are made of. Imports torch; never Ray or Prometheus."""

from stream_adapters.affine_learner import AffineLearner, AffineOptions
from stream_adapters.batch_learner import BatchLearner, BatchOptions
from stream_adapters.errors import AdapterError
from stream_adapters.feature_learner import (
    FeatureLearner,
    FeatureOptions,
    SelfSupervisedLearner,
    SelfSupervisedOptions,
)
from stream_adapters.gallery import Gallery, Probe
from stream_adapters.guard import Guard, GuardEvent
from stream_adapters.learner import Answer, Learner, Output
from stream_adapters.models.load import load_model
from stream_adapters.options import Options, option
from stream_adapters.registry import adapt, find_method, method_names
from stream_adapters.teaching.teachable import Teachable, taught_examples, usefulness

__all__ = [
    "AdapterError",
    "AffineLearner",
    "AffineOptions",
    "Answer",
    "BatchLearner",
    "BatchOptions",
    "FeatureLearner",
    "FeatureOptions",
    "Gallery",
    "Guard",
    "GuardEvent",
    "Learner",
    "Options",
    "Output",
    "Probe",
    "SelfSupervisedLearner",
    "SelfSupervisedOptions",
    "Teachable",
    "adapt",
    "find_method",
    "load_model",
    "method_names",
    "option",
    "taught_examples",
    "usefulness",
]
