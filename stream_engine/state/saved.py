"""Learners out of a state directory, for commands that read it while an engine may be running."""

import logging
from dataclasses import replace
from os import PathLike
from typing import Any

from stream_adapters import Learner
from stream_adapters.models.classifier import Classifier
from stream_adapters.registry import Method
from stream_adapters.user_code import names_a_file
from stream_engine.errors import UsageError
from stream_engine.runtime.model import weights_digest
from stream_engine.state.checkpoint import misfit
from stream_engine.state.encoding import decode
from stream_engine.state.store import Store


def saved_learner(
    url: str | PathLike[str], model: Classifier, stream: str | None, method: str | None = None
) -> tuple[Learner[Any], dict[str, Any] | None]:
    """A stream's learner as last checkpointed, and the state of its gallery if it had one.

    A state never chooses code to run, so a `method` from a user's file must be named again.
    """
    store = Store(url)
    checkpoint = store.latest(
        logging.getLogger("stream_engine").warning, None if stream is None else [stream]
    )
    records = checkpoint.streams if checkpoint else {}
    found = {name: (record.recipe, record.snapshot) for name, record in records.items() if record.snapshot}
    if not found:
        raise UsageError(f"{store.shown} holds no learner. Make one with: stream-engine run --state")
    if stream is None and len(found) == 1:
        (stream,) = found
    if stream is None or stream not in found:
        raise UsageError(f"Choose one of the streams in {store.shown} with --stream: {', '.join(found)}.")
    recipe, snapshot = found[stream]
    if method is None and names_a_file(recipe.method):
        raise UsageError(f"The stream {stream} used a method from a file. Give --method {recipe.method}.")
    if reason := misfit(
        recipe, replace(recipe, weights=weights_digest(model), method=method or recipe.method)
    ):
        raise UsageError(
            f"The state of the stream {stream} {reason}. Give the options that it was made with."
        )
    state = decode(snapshot.data)
    made = Method.for_model(model, recipe.method, recipe.options, recipe.guard, recipe.teach)
    (learner := made.learner(model, seed=0)).load_state_dict(state["learner"])
    return learner, state.get("gallery")
