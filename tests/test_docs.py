"""Every `python` block in the docs is a whole program that runs, and every link leads somewhere."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest

import dualplane as dp
from dualplane.testing._processes import run_ranks
from tests.support.torchrun import ROOT, Job

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")])
SAMPLES = {
    f"{page.relative_to(ROOT)}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S), 1)
}


def run_script(path):
    os.chdir(path.parent)
    runpy.run_path(str(path))


@pytest.mark.long
@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_runs(name, tmp_path):
    script = tmp_path / "sample.py"
    script.write_text(SAMPLES[name])
    if "__main__" in SAMPLES[name]:  # it starts processes of its own, which import it
        with Job([sys.executable, script], cwd=tmp_path) as job:
            code, output = job.wait()
        assert code == 0, output
        assert "leaked" not in output  # as extensions, such as triton's, report at exit
    else:
        assert run_ranks(run_script, 1, script)[0] == (None, None, 0)


def test_the_first_sample_runs_on_several_ranks(tmp_path):
    script = tmp_path / "sample.py"
    script.write_text(SAMPLES["README.md-1"])
    assert run_ranks(run_script, 3, script) == [(None, None, 0)] * 3


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_reference_names_all_that_is_public():
    reference = Path(ROOT, "docs/api.md").read_text()
    names = [*dp.__all__, *dp.autograd.__all__, *dp.testing.__all__, *vars(dp.CommContext)]
    assert [name for name in names if not name.startswith("_") and name not in reference] == []
