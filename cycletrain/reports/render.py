"""Filling a template. Everything that goes in is escaped, and the page may load nothing from anywhere."""

import base64
import hashlib
import io
from functools import cache
from pathlib import Path

import jinja2
from PIL import Image

from cycletrain.files import replacing

_TEMPLATES = Path(__file__).parent / "templates"


def write_page(path: Path, template: str, **values: object) -> None:
    script = (_TEMPLATES / "slider.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = _environment().get_template(template).render(values, script=script, script_digest=digest)
    with replacing(path) as file:
        file.write(page.encode(errors="replace"))  # A file's name need not be Unicode.


def number(value: float | None, form: str = ".3g") -> str:
    return "-" if value is None else format(value, form)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, data_url=_data_url)
    return environment


def _data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=2)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
