"""From the arguments of `run` and `check` to a job."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stream_engine.cli.arguments import named, pairs
from stream_engine.errors import UsageError
from stream_engine.fleet import Fleet, Section, read_fleet
from stream_engine.runtime.job import Job
from stream_engine.runtime.request import Request
from stream_engine.settings import RunSettings

_ON_SCREEN: dict[str, Any] = {"output": "-"}


def requests_from(
    given: Mapping[str, Any], sources: list[str] | None, options: list[str] | None, config: Path | None
) -> tuple[list[Request], RunSettings, Mapping[str, object]]:
    """The command line overrides a fleet file's top and its defaults, but not what a stream says itself."""
    fleet = read_fleet(config.expanduser()) if config else Fleet(Section("", {}, {}), {})
    shared = Section("", dict(given), pairs(options)).over(fleet.defaults)
    requests = []
    for name, section in fleet.streams.items():
        section = section.over(shared)
        requests.append(Request(name, section.source, _settings(section), section.options, section.place))
    for name_or_none, source in named(sources or []):
        requests.append(Request(name_or_none, source, _settings(shared), shared.options))
    if not requests:
        raise UsageError("Give at least one source, or a fleet file with --config.")
    first = Section("", {"model": requests[0].settings.model}, {})
    return requests, _settings(shared.over(first)), shared.options


def job_from(
    given: Mapping[str, Any], sources: list[str] | None, options: list[str] | None, config: Path | None
) -> Job:
    return Job(*requests_from(given, sources, options, config))


def _settings(section: Section) -> RunSettings:
    where = f"{section.place}: " if section.place else ""
    if "model" not in section.values:
        raise UsageError(
            f"{where}Name the model with " + ("`model:`, here or under `defaults:`." if where else "--model.")
        )
    try:
        return RunSettings(**_ON_SCREEN | section.values)
    except UsageError as error:
        raise UsageError(f"{where}{error}") from error
