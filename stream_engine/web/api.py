"""The HTTP API. A stream is named in the query or the body, since its name may hold any character."""

import base64
import time
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, StrictInt, StrictStr

from stream_engine.monitoring.status import stream_status
from stream_engine.runtime.controls import Controls, Switch
from stream_engine.runtime.engine import Engine

_SHOWN_EVENTS = 20
_LAST_FRAME = 2**62


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Target(Body):
    stream: str | None = None


class Rollback(Target):
    to: int | None = None


class Removal(Body):
    stream: str
    forget: bool = False


class Addition(Body):
    stream: Annotated[str, Field(min_length=1)]
    source: str
    method: str | None = None
    options: dict[str, str | float | int | bool] = {}
    fps: float | None = None
    region: list[str] | None = None
    watch: bool | None = None


class Label(Target):
    frame: Annotated[int, Field(ge=0, le=_LAST_FRAME)]
    label: StrictInt | StrictStr


class Labels(Body):
    labels: list[Label]


class Named(Target):
    name: Annotated[str, Field(pattern=r"\S")]


class Enrolment(Named):
    images: Annotated[list[Base64Bytes], Field(min_length=1)]


def router(engine: Engine) -> APIRouter:
    api, controls = APIRouter(prefix="/api"), Controls(engine)

    @api.get("/status")
    def status(stream: str | None = None, since: float | None = None) -> dict[str, Any]:
        """With `since`, each stream's points of history after that time."""
        streams = []
        for lane in engine.lanes.values() if stream is None else [controls.lane(stream)]:
            account = lane.account
            extras = {
                "events": [asdict(event) for event in list(account.events)[-_SHOWN_EVENTS:]],
                "restore_points": controls.restore_points(lane),
                "history": [] if since is None else [p for p in list(account.history) if p["time"] > since],
            }
            streams.append(stream_status(account) | extras)
        return {
            "time": time.time(),
            "streams": streams,
            "alarms": [alarm for alarm in list(engine.alarms.values()) if alarm],
            "keeps_state": engine.keeper.store is not None,
            "checkpointed_at": engine.keeper.written_at,
        }

    @api.get("/picture")
    def picture(stream: str | None = None, frame: int = -1) -> Response:
        """That of `frame` if it is still kept, or else the latest."""
        if not (pictures := list(controls.lane(stream).account.pictures)):
            raise HTTPException(404, "The stream has had no frame yet.")
        return Response(dict(pictures).get(frame, pictures[-1][1]), media_type="image/jpeg")

    @api.get("/events")
    def events(stream: str | None = None) -> list[dict[str, Any]]:
        accounts = engine.accounts if stream is None else [controls.lane(stream).account]
        found = ({"stream": each.name} | asdict(event) for each in accounts for event in list(each.events))
        return sorted(found, key=lambda event: event["time"])

    @api.get("/prediction")
    def prediction(
        frame: Annotated[int, Query(ge=0, le=_LAST_FRAME)], stream: str | None = None
    ) -> dict[str, Any]:
        return controls.prediction(stream, frame)

    @api.post("/reset")
    def reset(body: Target) -> dict[str, str]:
        return {"message": controls.reset(body.stream)}

    @api.post("/rollback")
    def rollback(body: Rollback) -> dict[str, str]:
        return {"message": controls.roll_back(body.stream, body.to)}

    @api.post("/boundary")
    def boundary(body: Target) -> dict[str, str]:
        return {"message": controls.boundary(body.stream)}

    @api.post("/checkpoint")
    def checkpoint() -> dict[str, str]:
        return {"message": f"Wrote checkpoint {controls.checkpoint()}."}

    @api.post("/add")
    def add(body: Addition) -> dict[str, str]:
        overrides = body.model_dump(exclude={"stream", "source", "options"}, exclude_none=True)
        return {
            "message": f"Added {', '.join(controls.add(body.stream, body.source, overrides, body.options))}."
        }

    @api.post("/remove")
    def remove(body: Removal) -> dict[str, str]:
        controls.remove(body.stream, body.forget)
        return {"message": f"Removed {body.stream}."}

    @api.post("/labels")
    def labels(body: Labels) -> dict[str, Any]:
        return controls.label((each.stream, each.frame, each.label) for each in body.labels)

    @api.post("/enrol")
    def enrol(body: Enrolment) -> dict[str, str]:
        count = controls.enrol(body.stream, body.name.strip(), body.images)
        return {"message": f"Enrolled {count} new of {len(body.images)} images as {body.name.strip()}."}

    @api.post("/teach")
    def teach(body: Enrolment) -> dict[str, str]:
        return {"message": controls.teach(body.stream, body.name.strip(), body.images)}

    @api.post("/forget")
    def forget(body: Named) -> dict[str, str]:
        return {"message": controls.forget(body.stream, body.name.strip())}

    @api.get("/suggestions")
    def suggestions(stream: str | None = None) -> list[dict[str, Any]]:
        return [
            each | {"jpeg": base64.b64encode(each["jpeg"]).decode()} for each in controls.suggestions(stream)
        ]

    @api.post("/{action}")
    def switch(action: Switch, body: Target) -> dict[str, str]:
        return {"message": controls.switch(action, body.stream)}

    return api
