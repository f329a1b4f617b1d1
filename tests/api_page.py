"""Write docs/api.md from the docstrings of the public names. `make api` runs this, and a test fails if it is due."""

import inspect
import re
import textwrap
from pathlib import Path

import mps_transforms

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """# API

<!-- `make api` writes this page from the docstrings. Edit those instead. -->

Import these names from `mps_transforms`. Every module whose name starts with an underscore is private. *The device* is
the learner's, which is `mps` on a Mac. To *narrow* is to convert float64 to float32. The examples assume these imports:

```python
import torch
from tensordict.nn import TensorDictModule
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv, StepCounter, TransformedEnv

from mps_transforms import *
```
"""
# The public names in the page's order, each with the methods that users call.
NAMES = {
    "mps_ready": "",
    "make_collector": "",
    "ready_buffer": "",
    "install": "",
    "SafeDeviceCast": "",
    "KeyedDeviceCast": "for_policy",
    "ObservationNorm": "init_stats freeze unfreeze",
    "ReadyEnv": "map_simulators init_stats eval train collector_kwargs to append_transform insert_transform "
    "state_dict load_state_dict auto_register_info_dict set_info_dict_reader",
    "export_policy": "",
    "load_policy": "",
    "diagnose": "",
    "watch_transfers": "",
}


def signature_of(name, value):
    """The call as a user writes it, without annotations."""
    parameters = inspect.signature(value).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    call = f"{name}{inspect.Signature(plain)}"
    return textwrap.fill(call, 100, subsequent_indent="    ")


def markdown_of(docstring):
    """A docstring in Google's style as Markdown: its arguments become a list, and its example a block of code."""
    text, *sections = re.split(r"^(Args|Returns|Raises|Example):\n", docstring, flags=re.MULTILINE)
    parts = [text.strip()]
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if title == "Example":
            parts.append(f"```python\n{body}\n```")
        elif title == "Returns":
            parts.append(f"**Returns:** {body}")
        else:
            items = re.sub(r"^([*\w]+):", r"- `\1`:", body, flags=re.MULTILINE).replace("\n    ", "\n  ")
            parts.append(f"**{'Arguments' if title == 'Args' else title}**\n\n{items}")
    return "\n\n".join(parts)


def entry(heading, name, value):
    is_constructed_by_users = value is not mps_transforms.ReadyEnv
    signature = f"```text\n{signature_of(name, value)}\n```\n\n" if is_constructed_by_users else ""
    return f"{heading} {name}\n\n{signature}{markdown_of(inspect.getdoc(value))}\n"


def page():
    entries = [INTRODUCTION]
    for name, methods in NAMES.items():
        value = getattr(mps_transforms, name)
        entries.append(entry("##", name, value))
        entries += [entry("###", f"{name}.{method}", getattr(value, method)) for method in methods.split()]
    return "\n".join(entries)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
