"""Plans as a web page that needs no script and no other file."""

from functools import cache
from pathlib import Path

import jinja2

from qgemm.planner.arch.sm100 import COLUMNS
from qgemm.planner.plan import Plan, candidates
from qgemm.planner.report.page import roofline, tiles

_CANDIDATES = 8


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        extensions=["jinja2.ext.do"],
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: round(value, 2) if isinstance(value, float) else value,
    )
    environment.filters["commas"] = "{:,}".format
    environment.globals |= {
        "tmem_columns": COLUMNS,
        "tile_map_of": tiles.tile_map,
        "roofline_of": roofline.roofline,
        "candidates_of": lambda plan: candidates(plan, _CANDIDATES),
    }
    return environment.get_template("page.html")


def render(plan: Plan, *others: Plan) -> str:
    """A whole document, whose styles reach nothing outside it, so that a notebook can hold it."""
    return _template().render(plans=(plan, *others))
