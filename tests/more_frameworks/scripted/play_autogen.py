import asyncio

from autogen_ext.models.replay import ReplayChatCompletionClient

from examples.frameworks.with_autogen import main

BLOCKS = """```Python
import math, pathlib
pathlib.Path("n").write_text(str(math.factorial(100)))
```
```sh
echo "wc counts $(wc -c < n)"; exit 3
```
```python
print("ran after a failure")
```"""

model = ReplayChatCompletionClient([BLOCKS, "Done."])
print(asyncio.run(main(model)))
print(model.create_calls[-1]["messages"][-1].content)
