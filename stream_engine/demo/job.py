"""The demo as a job: the same frames for the frozen model and for a learner."""

from dataclasses import replace

from stream_engine.demo import CONDITIONS, PHOTOS
from stream_engine.runtime.job import Job
from stream_engine.runtime.model import feed_options, load_classifier
from stream_engine.runtime.request import Request
from stream_engine.settings import RunSettings
from stream_sources import Reading
from stream_sources.readers.columns import Columns
from stream_sources.shifts import build_order
from stream_sources.shifts.layouts import open_dataset
from stream_sources.shifts.replay import Replay


def demo_job(settings: RunSettings) -> Job:
    model = load_classifier(settings)
    feed = feed_options(model, False, settings, settings.max_frames)
    photos = open_dataset(PHOTOS, Columns(), Reading(feed.classes, lambda _: None))
    labels = {name: photos.domain(name).labels for name in CONDITIONS}
    order = build_order(
        labels, domain_order="continual", label_order="shuffled", frames_per_domain=None, seed=settings.seed
    )
    source = Replay("photos", photos, order, feed.fit, settings.seed)
    settings = replace(settings, model=model.net)
    plain = replace(settings, method="frozen", guard=False)
    return Job([Request("frozen", source, plain), Request("adapted", source, settings)], settings, {})
