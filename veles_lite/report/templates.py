"""The pages' templates, which escape all text."""

from pathlib import Path

import jinja2


def template(path: Path) -> jinja2.Template:
    loader = jinja2.FileSystemLoader([path.parent, Path(__file__).parent])
    options = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return options.get_template(path.name)
