"""A sweep or a comparison as one HTML file, with nothing to fetch."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from importlib import resources

from modeling.evaluation.metrics.significance import ERROR_RATE
from modeling.evaluation.report.charts import FRAME, charts
from modeling.evaluation.report.examples import explorer
from modeling.evaluation.sweep.comparison import Sweep, Sweeps
from modeling.evaluation.sweep.results import TaskResults


def render(result: Sweep | Sweeps, by_task: Sequence[TaskResults], key: str) -> Iterator[str]:
    """The page in pieces. `key` tells this comparison from others whose reports share the folder."""
    import jinja2

    page, style, script = (
        resources.files(__package__).joinpath(f"report.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    template = jinja2.Template(page, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    sweeps = {"": result} if isinstance(result, Sweep) else result
    sections = [
        {
            "name": name,
            "sweep": sweep,
            "charts": charts(sweep, of_task.logged_losses()),
            "explorer": explorer(sweep, of_task.task),
            "settings": of_task.shown_settings(),
        }
        for (name, sweep), of_task in zip(sweeps.items(), by_task, strict=True)
    ]
    return template.generate(
        key=key,
        overview=None if isinstance(result, Sweep) else result.table(),
        sections=sections,
        frame=FRAME,
        error_rate=f"{ERROR_RATE:.0%}",
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
