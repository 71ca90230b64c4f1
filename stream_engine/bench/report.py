"""The result files: Parquet, JSON, and one HTML page that needs nothing else."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from jinja2 import Environment, PackageLoader, StrictUndefined

from stream_engine.bench import charts
from stream_engine.bench.plan import BASELINE
from stream_engine.bench.scores import ERRORS, HARM_POINTS, Results, Row, mean_by
from stream_engine.bench.store import Store
from stream_engine.bench.tables import notes, shown, stream_table, verdict

_FULL_COLOUR_POINTS = 30


def write_results(results: Results, store: Store) -> Path:
    return write_files(store, results.rows, notes(results), results.failures, page(results))


def write_files(store: Store, rows: list[Row], remarks: list[str], failures: list[str], html: str) -> Path:
    """Write all three, and return the page's path."""
    with store.writing("results.parquet") as path:
        pq.write_table(pa.Table.from_pylist(rows), path)
    with store.writing("results.json") as path:
        path.write_text(json.dumps({"notes": remarks, "failures": failures, "runs": rows}))
    with store.writing("report.html") as path:
        path.write_text(html, encoding="utf-8")
    return store.folder / "report.html"


def render(template: str, **values: Any) -> str:
    templates = Environment(
        loader=PackageLoader("stream_engine.bench", "."), autoescape=True, undefined=StrictUndefined
    )
    return templates.get_template(template).render(**values)


def page(results: Results) -> str:
    plan = results.plan
    return render(
        "report.html.j2",
        model=Path(str(plan.settings.model)).name,
        source=Path(plan.source).absolute().name,
        plan=plan,
        results=results,
        harm=HARM_POINTS,
        notes=notes(results),
        grids=[grid for score in ERRORS if (grid := _grid(results, score))["streams"]],
        cost_chart=charts.error_against_cost(results),
        sections=[_section(results, stream) for stream in results.streams],
    )


def grid_cell(text: str, difference: float | None) -> dict[str, Any]:
    strength = 0.12 + 0.5 * min(1, abs(difference or 0) / _FULL_COLOUR_POINTS)
    return {
        "text": text,
        "difference": difference,
        "verdict": verdict(difference),
        "strength": f"{strength:.2f}",
    }


def _grid(results: Results, score: str) -> dict[str, Any]:
    streams = [s for s in results.streams if any(results.spread(s, m, score) for m in results.methods)]
    rows = []
    for method in results.ranked(score=score):
        cells = []
        for stream in streams:
            gap = None if method == BASELINE else results.spread(stream, method, f"{score}_minus_frozen")
            cells.append(
                grid_cell(shown(results.spread(stream, method, score), ".1f"), gap.mean if gap else None)
            )
        mean, worse = results.overall(method, score), sum(cell["verdict"] == "worse" for cell in cells)
        rows.append(
            {
                "method": method,
                "cells": cells,
                "mean": mean,
                "worse": worse,
                "cost": results.overall(method, "cost_f"),
            }
        )
    return {"score": score, "title": ERRORS[score], "streams": streams, "rows": rows}


def _section(results: Results, stream: str) -> dict[str, Any]:
    by_domain = {m: mean_by(results.of(stream, m), "domain_errors", "domain") for m in results.ranked(stream)}
    frozen = by_domain.get(BASELINE, {})
    domains = list(dict.fromkeys(domain for errors in by_domain.values() for domain in errors))
    cells = {
        method: [
            grid_cell(f"{errors[d]:.1f}", errors[d] - frozen.get(d, errors[d]))
            if d in errors
            else grid_cell("-", None)
            for d in domains
        ]
        for method, errors in by_domain.items()
    }
    return {
        "name": stream,
        "frames": max(row["frames"] for row in results.rows if row["stream"] == stream),
        "chart": charts.error_over_time(results, stream),
        "table": stream_table(results, stream),
        "domains": domains,
        "by_domain": cells,
    }
