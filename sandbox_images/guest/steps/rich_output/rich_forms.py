"""Finds the one form, with its media type, in which an object is best shown."""

from __future__ import annotations

import json
import re
import sys
from binascii import a2b_base64

from executor_api.codec.records import derives

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    # A media type and its data.
    Form = tuple[str, bytes]

PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_IN_BASE64 = (*PICTURES, "application/pdf")
_METHODS = {
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "text/html": "_repr_html_",
    "image/svg+xml": "_repr_svg_",
}
_CHART_TYPE = re.compile(r"application/vnd\.(plotly|vega|vegalite)\.v\d+[+.]json")
# These libraries' rich forms only dress up what their text says.
_NOT_CHARTS = ("dask", "numpy", "pandas", "pint", "polars", "pyarrow", "rich", "sklearn", "sympy", "xarray")


def chart_form(shown: Any) -> Form | None:
    """The form of a plotly, Altair or Bokeh chart. Their own depend on a notebook, or on a setting."""
    kind = type(shown)
    if derives(kind, "plotly.basedatatypes", "BaseFigure"):
        return plotly_form(shown)
    if derives(kind, "altair", "TopLevelMixin"):
        spec = shown.to_dict()
        version = sys.modules["altair"].SCHEMA_VERSION.partition(".")[0]
        return f"application/vnd.vegalite.{version}+json", json.dumps(spec, default=str).encode()
    if derives(kind, "bokeh.models", "LayoutDOM"):
        page = __import__("bokeh.embed").embed.file_html(shown, sys.modules["bokeh.resources"].CDN)
        return "text/html", page.encode()
    return None


def plotly_form(figure: Any) -> Form:
    plotly = __import__("plotly.offline")
    chart = json.loads(plotly.io.to_json(figure))
    # How arrays are written depends on the version of the script that will draw them.
    chart["plotlyjs"] = plotly.offline.get_plotlyjs_version()
    return "application/vnd.plotly.v1+json", json.dumps(chart).encode()


def in_kernel() -> bool:
    # get_ipython() imports this module, which fails while IPython itself is being imported.
    if "IPython.core.interactiveshell" not in sys.modules:
        return False
    return bool(getattr(sys.modules.get("IPython"), "get_ipython", bool)())


def is_chart(shown: object) -> bool:
    """Whether to show it unasked. An image crosses as a value, and a kernel shows IPython's own."""
    kind = type(shown)
    packages = _packages(kind)
    if packages & {"PIL", *_NOT_CHARTS} or ("IPython" in packages and in_kernel()):
        return False
    return any(hasattr(kind, method) for method in ("_repr_mimebundle_", *_METHODS.values()))


def notebook_form(shown: object) -> Form | None:
    """What the object would give a notebook: a picture if it has one, then a chart's data, then a page."""
    pictures_only = bool(_packages(type(shown)) & set(_NOT_CHARTS))
    bundle = None if pictures_only else _call(shown, "_repr_mimebundle_", include=None, exclude=None)
    bundle = bundle if isinstance(bundle, dict) else {}
    others = (*filter(_CHART_TYPE.fullmatch, bundle), "text/html", "image/svg+xml")
    for kind in PICTURES if pictures_only else (*PICTURES, *others):
        if content := bundle.get(kind) or _call(shown, _METHODS.get(kind, "")):
            return kind, as_bytes(kind, content)
    return None


def _packages(kind: type) -> set[str]:
    return {str(base.__module__).partition(".")[0] for base in kind.__mro__}


def _call(shown: object, name: str, **options: object) -> Any:
    method = getattr(type(shown), name, None)
    content = method(shown, **options) if callable(method) else None
    # The second of a pair is metadata.
    return content[0] if isinstance(content, tuple) else content


def as_bytes(kind: str, content: Any) -> bytes:
    if isinstance(content, bytes):
        return content
    if not isinstance(content, str):
        return json.dumps(content, default=str).encode()
    return a2b_base64(content) if kind in _IN_BASE64 else content.encode("utf-8", "backslashreplace")
