import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("page", "index", "want"), [("README.md", 0, "True True"), ("docs/python.md", 1, "2.0")])
def test_a_printed_program_gives_what_it_says(page, index, want, capsys):
    exec(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[index], {})
    assert capsys.readouterr().out.strip() == want
