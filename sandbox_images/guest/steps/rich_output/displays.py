"""Sends charts and images to the client: those that the code shows, and those that a step leaves unshown."""

from __future__ import annotations

import ast
import contextlib
import sys
from functools import partial

from executor_api.codec import describe, stand_in
from executor_api.codec.records import derives
from executor_api.limits import MAX_DISPLAYS, MAX_VALUE_BYTES

from ...slots import WireValue
from . import figures
from .rich_forms import PICTURES, chart_form, in_kernel, is_chart, notebook_form, plotly_form

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import Any

    from ...link import Link

# Drawing takes time from the step, and a loop that saves figures often leaves them all open.
_MAX_UNASKED = 20


class _ThisStep:
    def __init__(self, number: int) -> None:
        self.number = number
        self.sent = 0
        # By id. Each entry holds its object, so that the id is not used again.
        self.shown: dict[int, object] = {}
        # The figures that the client gets as the answer.
        self.answered: set[object] = set()


_step = _ThisStep(0)


def _this_step(link: Link) -> _ThisStep:
    global _step
    if _step.number != link.step:
        _step = _ThisStep(link.step)
    return _step


def send(link: Link, mime_type: str, data: bytes) -> None:
    """Outside a step, and in a forked child, there is nobody to show it to."""
    if len(data) > MAX_VALUE_BYTES:
        raise ValueError(f"This is too large to show: the limit is {MAX_VALUE_BYTES >> 20} MiB.")
    if link.step and not link.in_child_process():
        _this_step(link).sent += 1
        reply = link.display(mime_type, WireValue({"json": 0, "binary": len(data)}, [data]))
        if "error" in reply:
            print(f"Not shown: {reply['error']['message']}", file=sys.stderr)


def display(link: Link, objects: Iterable[Any]) -> None:
    for shown in objects:
        _this_step(link).shown[id(shown)] = shown
        if form := _picture(shown) or chart_form(shown):
            send(link, *form)
            continue
        if form := notebook_form(shown):
            send(link, *form)
        # The model cannot read a page, so it gets the text as well.
        if form is None or form[0] not in PICTURES:
            is_markup = type(shown).__module__.startswith("IPython.")
            print(shown.data if is_markup and isinstance(getattr(shown, "data", None), str) else shown)


def _picture(shown: Any) -> tuple[str, bytes] | None:
    if figure := figures.figure_of(shown):
        return "image/png", figures.picture(figure)
    if derives(type(shown), "PIL.Image", "Image"):
        from executor_api.codec.types.images import as_png

        return "image/png", as_png(shown)
    return None


def as_answer(link: Link, value: Any) -> Any:
    """What to answer with in place of `value`. A chart that cannot become an image is shown instead."""
    if (pyplot := sys.modules.get("matplotlib.pyplot")) and value is pyplot:
        value = pyplot.gcf()
    if figure := figures.figure_of(value):
        _this_step(link).answered.add(figure)
        return figure
    _show_charts(link, value)
    return value


def as_last_value(value: object) -> object:
    figure = figures.figure_of(value)
    return value if figure is None else stand_in(value) if figures.is_blank(figure) else figure


def show_leftovers(link: Link, value: object, source: str) -> None:
    """At the end of a step, show the figures that it drew, and a chart that is its last expression."""
    step, own = _this_step(link), figures.figure_of(value)
    drawn = [
        figure
        for figure in dict.fromkeys([*figures.open_figures(), *filter(None, [own])])
        if not (figures.is_settled(figure) or figures.is_blank(figure))
    ]
    room = max(min(_MAX_UNASKED, MAX_DISPLAYS - step.sent), 0)
    for position, figure in enumerate(drawn):
        if position >= room or figure in step.answered:
            figures.settle(figure, delivered=figure in step.answered)
            continue
        with _reporting_failure():
            if data := figures.new_picture(figure):
                send(link, "image/png", data)
    if len(drawn) > room:
        print(f"{len(drawn) - room} more open figures were not shown.", file=sys.stderr)
    _show_charts(link, value, lambda: _ends_in_assignment(source))
    step.shown.clear()


def _show_charts(link: Link, value: Any, is_only_stored: Callable[[], bool] = bool) -> None:
    """Show the value, or its items, if they are charts that this step has not shown."""
    step, parts = _this_step(link), [value]
    if type(value) in (list, tuple, dict) and len(value) <= _MAX_UNASKED:
        parts = list(value.values() if type(value) is dict else value)
    for part in parts:
        with _reporting_failure():
            if is_chart(part) and id(part) not in step.shown and step.sent < MAX_DISPLAYS:
                step.shown[id(part)] = part
                if not is_only_stored() and (form := chart_form(part) or notebook_form(part)):
                    send(link, *form)


def _ends_in_assignment(source: str) -> bool:
    """Such a step has a value too, but the code is still building that chart."""
    try:
        return isinstance(ast.parse(source).body[-1], (ast.Assign, ast.AnnAssign, ast.AugAssign))
    except (SyntaxError, IndexError):
        return False


@contextlib.contextmanager
def _reporting_failure() -> Iterator[None]:
    """The code did not ask for this chart to be shown, so a fault in it must not fail the step."""
    try:
        yield
    except Exception as error:
        print(f"A chart was not shown. {type(error).__name__}: {describe(error, 500)}", file=sys.stderr)


def patch(link: Link, module: Any) -> None:
    """Reroute a library that was just imported."""

    def show(shown: Any, *args: Any, **kwargs: Any) -> None:
        display(link, [shown])

    def show_plotly(fig: Any, *args: Any, **kwargs: Any) -> None:
        """The figure may be a plain dict."""
        _this_step(link).shown[id(fig)] = fig
        send(link, *plotly_form(fig))

    name = module.__name__
    if name == "matplotlib.pyplot":
        figures.patch_pyplot(module, partial(send, link, "image/png"))
    elif name == "matplotlib.figure":
        module.Figure.show = show
    elif name == "PIL.Image":
        module.Image.show = show
    elif name == "plotly.io._renderers":
        module.show = show_plotly
    elif name == "altair":
        module.TopLevelMixin.show = module.TopLevelMixin.display = show
    elif name == "bokeh.io.showing":
        module.show = show
    elif not in_kernel():  # A real kernel has its own display.
        module.display = lambda *objects, **options: display(link, objects)
