"""Lets the guest's steps use a kernel's magics and rich display."""

from __future__ import annotations

import builtins
import contextlib
import re
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

from IPython.core.display import DisplayObject
from IPython.core.interactiveshell import ExecutionResult
from IPython.display import display

from ..core import Guest
from ..steps.notebook.autoreload import autoreload
from ..steps.rewrite import VALUE, compile_step, execute, parse
from ..steps.rich_output import displays
from ..steps.rich_output.rich_forms import PICTURES, as_bytes
from ..steps.run import parse_step

_uncolour = partial(re.compile(r"\x1b\[[0-9;]*m").sub, "")


class Shell:
    """Steps stay the guest's to run. IPython only rewrites them, and serves the calls that it adds."""

    def __init__(self, shell: Any, guest: Guest) -> None:
        self._shell = shell
        self._guest = guest
        self._share_namespace()
        vars(builtins).update(get_ipython=shell.get_ipython, display=display)
        sys.displayhook = sys.__displayhook__
        shell.colors = "nocolor"
        # These are the ways by which IPython would write to iopub, or print an error and carry on.
        shell.system, shell.run_cell = self._system, self._run_cell
        shell.showtraceback = shell.showsyntaxerror = _raise_again
        shell.display_pub.publish = self._publish
        shell.display_pub.clear_output = lambda wait=False: None
        shell.set_hook("show_in_pager", _page, 0)
        shell.alias_manager.soft_define_alias("ls", "ls -F")
        # Packages come as on every backend: the kernel's own folders are read-only, or shared.
        shell.register_magic_function(lambda line: self._run_line(f"pip {line}"), magic_name="pip")
        shell.register_magic_function(lambda line: self._run_line(f"conda {line}"), magic_name="conda")
        self._set_up_plots = shell.find_line_magic("matplotlib")
        shell.register_magic_function(self._matplotlib, magic_name="matplotlib")
        # IPython's own autoreload waits for a cell to run, which none does here.
        shell.register_magic_function(autoreload, magic_name="autoreload")
        shell.register_magic_function(lambda line: None, magic_name="aimport")
        for name in ("load_ext", "reload_ext"):
            shell.register_magic_function(_unless_autoreload(shell.find_line_magic(name)), magic_name=name)
        shown_as = shell.display_formatter.ipython_display_formatter
        shown_as.for_type(str, print)
        for module, name in (("matplotlib.figure", "Figure"), ("PIL.Image", "Image")):
            shown_as.for_type_by_name(module, name, lambda shown: displays.display(guest.link, [shown]))
        guest.steps.transformers.append(self._transform)
        guest.steps.finishers.append(self._finish)

    def _share_namespace(self) -> None:
        shell, namespace = self._shell, self._guest.steps.state.namespace
        shell.user_module, shell.user_ns = sys.modules["__main__"], namespace
        shell.ns_table.update(user_global=namespace, user_local=namespace)
        shell.init_user_ns()
        for name in ("exit", "quit", "open"):
            namespace.pop(name, None)
        shell.user_ns_hidden.update(namespace)

    def _transform(self, source: str) -> str:
        """Whatever is Python already is left as it is."""
        if not any(mark in source for mark in "!%?"):
            return source
        with contextlib.suppress(SyntaxError, ValueError):
            parse(source, "<step>")
            return source
        # IPython drops leading blank lines, which would shift a traceback's.
        blank = source[: len(source) - len(source.lstrip())].count("\n")
        try:
            return "\n" * blank + str(self._shell.input_transformer_manager.transform_cell(source))
        except Exception:
            return source

    def _finish(self) -> None:
        value = self._guest.steps.state.namespace.get(VALUE)
        if issubclass(type(value), DisplayObject):
            display(value)
        # After `%matplotlib inline`, this shows the open figures.
        self._shell.events.trigger("post_execute")

    def _run_cell(self, raw_cell: str, *arguments: object, **options: object) -> Any:
        """A cell inside a step, as `%%capture` runs one."""
        namespace, outcome = self._guest.steps.state.namespace, ExecutionResult(None)
        execute(compile_step(self._transform(raw_cell), "<cell>", parse_step), namespace)
        outcome.result = namespace.get(VALUE)
        return outcome

    def _system(self, command: str) -> None:
        """IPython's own gives the command a terminal, and with it colours and carriage returns."""
        self._run_line(self._shell.var_expand(command, depth=1))

    def _run_line(self, line: str) -> None:
        from ..steps.notebook.shell import run

        self._shell.user_ns["_exit_code"] = run(line, False, self._guest.environment)[0]

    def _matplotlib(self, line: str) -> None:
        """Models write this line from habit, so it is no error where there is nothing to set up."""
        if find_spec("matplotlib"):
            self._set_up_plots(line)

    def _publish(self, data: dict[str, Any], *arguments: object, **options: object) -> None:
        """Send each rich form, but one picture at most. Without a picture, the model reads the text."""
        picture = next((kind for kind in PICTURES if kind in data), None)
        rich = {k: v for k, v in data.items() if k == picture or k not in (*PICTURES, "text/plain")}
        for kind, content in rich.items():
            displays.send(self._guest.link, kind, as_bytes(kind, content))
        text = data.get("text/plain", "")
        if not text or text.startswith("<IPython."):
            text = next((content for kind, content in rich.items() if kind.startswith("text/")), text)
        if text and not picture:
            print(_uncolour(str(text)))


def _unless_autoreload(load: Callable[[str], object]) -> Callable[[str], object]:
    return lambda line: None if line.strip() == "autoreload" else load(line)


def _page(shell: Any, data: Any, *arguments: object, **options: object) -> None:
    print(_uncolour(data.get("text/plain", "") if isinstance(data, dict) else data))


def _raise_again(*arguments: object, **options: object) -> None:
    error = sys.exc_info()[1]
    if error is not None:
        raise error
