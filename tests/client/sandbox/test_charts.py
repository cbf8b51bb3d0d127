"""A chart comes in the step that made it, once, and never blank."""

import json

import pytest
from PIL import Image

from sandgate import Sandbox, StandIn

PNG, PLOTLY = "image/png", "application/vnd.plotly.v1+json"


def run(box, code):
    result = box.run(code)
    assert result.error is None, result.error.message
    return result


def shown(box, code):
    return [display.mime_type for display in run(box, code).displays]


@pytest.fixture(scope="module")
def box():
    with Sandbox("process") as made:
        yield made


@pytest.mark.parametrize(
    ("method", "content", "kind"),
    [
        ("_repr_html_", "'<b>'", "text/html"),
        ("_repr_svg_", "'<svg/>'", "image/svg+xml"),
        ("_repr_mimebundle_", "{'text/plain': 'a', 'text/html': '<b>'}", "text/html"),
        ("_repr_mimebundle_", f"({{'text/html': '<b>', '{PLOTLY}': {{'data': []}}}}, {{}})", PLOTLY),
        ("_repr_mimebundle_", "{'text/html': '<b>', 'image/png': 'AAAA'}", PNG),
    ],
)
def test_a_notebook_form(box, method, content, kind):
    made = f"class Chart:\n    def {method}(self, **options): return {content}\nchart = Chart()"
    assert shown(box, made) == []
    for code in ("chart", "display(chart)", "display(chart)\nchart", "final_answer({'a': chart})"):
        assert shown(box, code) == [kind], code


def test_a_failing_form_does_not_fail_the_step(box):
    result = run(box, "type('Chart', (), {'_repr_html_': lambda self: 1 / 0})()")
    assert "A chart was not shown. ZeroDivisionError" in result.logs and isinstance(result.value, StandIn)


@pytest.fixture(scope="module")
def plotting():
    with Sandbox("process", packages=["matplotlib", "pandas"], timeout=120) as made:
        run(
            made, "import matplotlib.pyplot as plt, pandas as pd\nframe = pd.DataFrame({'a': [1, 2], 'b': 3})"
        )
        run(
            made,
            "plt.rcParams.update({'figure.dpi': 20, 'xtick.labelbottom': False, 'ytick.labelleft': False})",
        )
        yield made


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps",
    [
        {"frame.plot()": 1, "1": 0, "plt.savefig('a.png')": 0, "plt.title('A')": 1, "plt.show()": 0},
        {"frame.plot();": 1, "frame.plot.bar()\nplt.show()": 1},
        {"plt.figure()\nframe.plot()\nplt.show()": 1},
        {"plt.subplots()\nframe.plot()\nplt.show()\nplt.tight_layout()": 1, "plt.gca()\nplt.show()": 0},
        {"figure, axes = plt.subplots()": 0, "axes.plot([1])\nfigure.canvas.draw()": 1},
        {"axes = frame.plot()\naxes.figure.show()\naxes": 1},
        {"figure = plt.Figure()\nfigure.subplots().plot([1])\nfigure": 1},
        {"frame.plot()\nplt.show()\nplt.title('No data')\nplt.show()": 2},
        {"plt.figure().subfigures(1, 2)[0].text(0, 0, 'a')\nframe.plot()\nplt.show()": 2},
        {"frame": 0, "display(frame)": 0},
        {"for n in range(22):\n    plt.figure().text(0, 0, n)": 20, "1": 0},
    ],
    ids=lambda steps: next(iter(steps)),
)
def test_how_many_pictures_each_step_gives(plotting, steps):
    run(plotting, "plt.close('all')")
    assert {code: len(shown(plotting, code)) for code in steps} == steps


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "final_answer(frame.plot())",
        "final_answer(answer=frame.plot(subplots=True))",
        "final_answer(list(frame.hist().flat))",
        "frame.plot(subplots=True)",
        "frame.plot()\nplt.show()\nfinal_answer(plt.gcf())",
        "frame.plot()\nfinal_answer(plt)",
        "frame.plot()\nplt.show()\nplt.savefig('a.png')\nfrom PIL import Image\nImage.open('a.png')",
    ],
)
def test_the_value_is_the_chart(plotting, code):
    result = run(plotting, f"plt.close('all')\n{code}")
    assert isinstance(result.value, Image.Image) and len(result.displays) <= 1
    assert any(red + 50 < blue for _, (red, _, blue, _) in result.value.getcolors(1 << 16))
    assert shown(plotting, "1") == shown(plotting, "plt.show()") == []


@pytest.mark.slow
def test_faults(plotting):
    assert isinstance(run(plotting, "plt.close('all')\nplt.figure()").value, StandIn)
    assert len(plotting.run("plt.plot([1])\n1 / 0").displays) == 1
    assert "A chart was not shown. ValueError" in run(plotting, r"plt.title('$\\nothing$')").logs
    assert run(plotting, "1").logs == ""


@pytest.mark.slow
def test_plotly_and_altair(box):
    box.install_packages(["plotly", "altair"])
    run(box, "import altair as alt, plotly.graph_objects as go, plotly.io")
    assert shown(box, "bars = alt.Chart(alt.Data(values=[{'a': 1}])).mark_bar().encode(x='a:Q')") == []
    for code in ("bars.show()", "bars", "final_answer(bars | bars)"):
        (chart,) = run(box, code).displays
        assert chart.mime_type.startswith("application/vnd.vegalite.v") and "data" in json.loads(chart.data)
    assert shown(box, "figure = go.Figure(go.Bar(y=[1, 2]))") == []
    for code in ("figure.show('browser')", "figure.show()\nfigure", "plotly.io.show(figure.to_dict())"):
        (chart,) = run(box, code).displays
        assert (chart.mime_type, json.loads(chart.data)["data"][0]["y"]) == (PLOTLY, [1, 2])


@pytest.mark.slow
def test_a_chart_that_the_code_closed_is_not_saved_in_place_of_a_new_figure(plotting):
    code = "plt.figure(figsize=(2, 2)); plt.plot([1]); plt.show()\n{}\nplt.savefig('a.png'); plt.close()\n"
    sizes = [
        run(plotting, code.format(line) + "plt.imread('a.png').shape[1]").value
        for line in ("", "plt.close()")
    ]
    assert sizes == [40, 128]
