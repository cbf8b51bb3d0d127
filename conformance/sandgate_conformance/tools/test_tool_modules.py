"""Tools whose names have a dot, which the code finds in modules."""

import threading

import pytest

from sandgate import Sandbox, ToolSource
from sandgate.errors import InvalidRequestError
from sandgate_conformance.checks import value


@pytest.mark.slow
def test_tools_in_modules(backend, arguments_for):
    together = threading.Barrier(2, timeout=100)
    tools = {
        "shop.price": lambda item: len(item),
        "shop.meet": together.wait,
        "late.*": lambda name, /, *args, **kwargs: [name, args, kwargs],
        "json.mine": lambda: 1,
    }
    with Sandbox(**arguments_for(backend), tools=tools) as box:
        assert value(box, "import shop as s\nfrom shop import price\nshop.price('a'), price('ab')") == (1, 2)
        assert value(box, "import asyncio\nsorted(await asyncio.gather(shop.meet(), s.meet()))") == [0, 1]
        assert value(box, "await late.find(1, name=2)") == ["find", (1,), {"name": 2}]
        assert value(box, "hasattr(late, '__path__'), hasattr(shop, 'prize')") == (False, False)
        assert "The nearest: price" in box.run("shop.prize").error.message
        assert value(box, "shop = None\njson.mine(), __import__('json').dumps(1)") == (1, "1")

        box.send_tools({"shop.price": lambda item: -1})
        assert value(box, "s is shop, s.price('a'), hasattr(s, 'meet'), 'late' in globals()") == (
            (True, -1, False, False)
        )
        source = ToolSource("def f(): pass", "f")
        for refused in ({"a": len, "a.b": len}, {"a.class": len}, {"a.b.c": len}, {"a.b": source}):
            with pytest.raises(InvalidRequestError):
                box.send_tools(refused)
