"""The manual's samples run, its links lead somewhere, and its reference is whole."""

import inspect
import re

import pytest

import torchere as pl

from jobs import TESTS

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if samples(page)], ids=lambda page: page.name)
def test_the_samples_run_after_the_readmes_program(page, registry):
    names = {"__name__": "sample"}
    for sample in (*samples(PAGES[0]), *samples(page)):
        exec(compile(sample, page.name, "exec"), names)
    assert names["pl"] is pl


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((.+?)\)", page.read_text("utf-8"))):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_argument_of_the_trainer_is_explained():
    text = "".join((ROOT / "docs" / name).read_text("utf-8") for name in ("reference.md", "lightning.md"))
    assert [name for name in inspect.signature(pl.Trainer).parameters if f"`{name}`" not in text] == ["unknown"]
