import re

import pytest

from datamod.config import schema
from datamod.config.settings import keys_of
from tests.support import ROOT


@pytest.mark.parametrize(
    "page", ["README.md", "docs/config.md", "docs/loader.md", "docs/guarantees.md"]
)
def test_the_python_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


@pytest.mark.parametrize("group", schema.DATA_GROUPS)
def test_the_config_reference_lists_the_schemas_options_and_keys(group):
    section = (
        (ROOT / "docs/config.md").read_text("utf-8").split(f"\n## {group}\n")[1].split("\n## ")[0]
    )
    rows = re.findall(r"^\| `(\w+)` \|(.*?)\|", section, re.MULTILINE)
    listed = {
        name: set(re.findall(r"`(\w+)`", rows[0][1] if "the same" in keys else keys))
        for name, keys in rows
    }
    assert listed == {name: set(keys_of(kind)) for name, kind in schema.GROUPS[group].items()}
    assert list(listed) == list(schema.GROUPS[group])
