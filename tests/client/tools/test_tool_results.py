"""What comes along with a tool's exception or result: attributes, packages, and time that is not counted."""

import csv
import dataclasses
import datetime
import json
import sqlite3
import subprocess
import types
import urllib.error
import xml.etree.ElementTree
import zoneinfo

import numpy as np
import pytest
import requests

from sandgate import Sandbox


@pytest.fixture(scope="module")
def box():
    with Sandbox("process") as made:
        yield made


def caught(box, error, kind, expression):
    def fail():
        raise error

    box.send_tools({"fail": fail})
    module = kind.rpartition(".")[0] or "builtins"
    result = box.run(f"import {module}\ntry:\n    fail()\nexcept {kind} as e:\n    seen = {expression}\nseen")
    assert result.error is None, result.error.message
    return result.value


class QuotaError(json.JSONDecodeError, KeyError):
    def __init__(self, left):
        super().__init__("spent", "", 0)
        self.left = left


@pytest.mark.parametrize(
    ("error", "kind", "attributes"),
    [
        (json.JSONDecodeError("no", "a\nbc", 3), "json.JSONDecodeError", "e.pos, e.lineno, e.msg, e.doc"),
        (json.JSONDecodeError("no", "a" * 2_000_000, 3), "ValueError", "e.pos"),
        (FileNotFoundError(2, "No such file", "a.txt"), "OSError", "e.errno, e.strerror, e.filename, e.args"),
        (
            subprocess.CalledProcessError(3, ["ls"], b"out", b"err"),
            "subprocess.SubprocessError",
            "e.returncode, e.cmd, e.stdout, e.stderr",
        ),
        (
            urllib.error.HTTPError("http://a.test", 404, "Gone", None, None),
            "urllib.error.URLError",
            "e.code, e.reason, hasattr(e, 'other')",
        ),
        (UnicodeDecodeError("utf-8", b"a\xff", 1, 2, "no"), "UnicodeDecodeError", "e.start, e.object"),
        (sqlite3.IntegrityError("taken"), "sqlite3.DatabaseError", "type(e) is sqlite3.IntegrityError"),
        (csv.Error("odd"), "csv.Error", "e.args"),
        (xml.etree.ElementTree.ParseError("odd"), "xml.etree.ElementTree.ParseError", "e.msg"),
        (KeyError((1, "a")), "KeyError", "e.args"),
        (StopIteration(4), "StopIteration", "e.value"),
        (QuotaError({"calls": [0]}), "json.JSONDecodeError", "e.left, isinstance(e, KeyError)"),
        (ExceptionGroup("both", [ValueError()]), "Exception", "e.message"),
        (
            requests.HTTPError("429", response=types.SimpleNamespace(status_code=429)),
            "requests.RequestException",
            "e.response.status_code",
        ),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, Exception) else "",
)
def test_an_exception_keeps_its_classes_and_attributes(box, error, kind, attributes):
    expression = f"type(e).__name__, str(e), {attributes}"
    expected = eval(expression, {"e": error, "sqlite3": sqlite3})
    assert caught(box, error, kind, expression) == expected
    # A fork's variables come by value, as a saved file's do.
    assert caught(box, error, kind, "bool(globals().update(kept=e))") is False
    with box.fork() as fork:
        result = fork.run(f"e = kept\nisinstance(e, {kind}), ({expression})")
    assert (result.error, result.value) == (None, (True, expected))


def test_objects_on_an_exception_stay_behind(box):
    settings = dataclasses.make_dataclass("Settings", ["key"])("hunter2")
    error = AttributeError("no", name="n", obj={"key": "hunter2"})
    vars(error).update(settings=[settings], _key="hunter2", rows=iter([1]), code=7)
    assert caught(box, error, "AttributeError", "vars(e), e.obj, e.name") == ({"code": 7}, None, "n")
    assert list(error.rows) == [1]


SLOW_IMPORT = """
import sys, time
class Slow:
    def find_spec(name, path=None, target=None):
        if name == 'numpy':
            time.sleep(1.2)
sys.meta_path.insert(0, Slow)
"""


@pytest.mark.slow
def test_the_first_import_for_a_result_is_not_counted_but_the_rest_is():
    with Sandbox("process", tools={"load": lambda: np.arange(3)}) as box:
        box.run(SLOW_IMPORT)
        result = box.run("print(load().sum())\ntime.sleep(30)", timeout=1)
        assert (result.logs, result.error.kind) == ("3\n", "timeout")


@pytest.mark.docker
def test_a_named_zone_brings_its_data_only_where_it_is_lacking(arguments_for):
    moment = datetime.datetime(2024, 7, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    arguments = arguments_for("docker")
    with Sandbox(**arguments) as box:
        box.send_variables({"moment": moment})
        assert not any(entry.startswith("tzdata") for entry in box.info.installed)
    options = {**arguments.get("backend_options", {}), "environment": {"PYTHONTZPATH": ""}}
    with Sandbox(**{**arguments, "backend_options": options}, tools={"now": lambda: moment}) as box:
        assert box.run("now().tzinfo.key, now().tzname()").value == ("Europe/Paris", "CEST")
