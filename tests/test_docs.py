"""Every `python` block in the docs runs, every link leads somewhere, and the reference names all that is public."""

import ast
import inspect
import os
import re
import runpy
import sys

import pytest
from torch.nn.parallel import DistributedDataParallel

import dualplane as dp
from dualplane.testing._processes import run_ranks
from tests.support.torchrun import ROOT, Job, free_port

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")])
REFERENCE = ROOT / "docs/api.md"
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


@pytest.mark.long
def test_the_readmes_broken_script_goes_as_shown(tmp_path):
    readme = (ROOT / "README.md").read_text()
    (tmp_path / "train.py").write_text(re.search(r"^```py\n(.*?)^```", readme, re.M | re.S)[1])
    before, after = re.findall(r"^```console\n\$ (.*?)\n(.*?)^```", readme, re.M | re.S)
    for (command, shown), module in ((before, "torch.distributed.run"), (after, "dualplane")):
        words = [sys.executable, "-m", module, *command.split()[1:]]
        with Job(words, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo", "PET_MASTER_PORT": str(free_port())}) as job:
            job.until(lambda job=job, shown=shown: all(line in job.output for line in shown.splitlines()))
            assert job.wait().returncode == 1 if module == "dualplane" else job.poll() is None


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


def defined_in(scope, dotted):
    name, _, rest = dotted.partition(".")
    for node in scope.body:
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        if name in (getattr(node, "name", None), *(getattr(target, "id", None) for target in targets)):
            return not rest or defined_in(node, rest)
    return False


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_and_functions_of_a_tour_exist(page):
    mentions = re.findall(r"`([\w/]+\.(?:py|c))(?:: ([\w.]+))?`", (ROOT / page).read_text())
    assert mentions
    for file, name in mentions:
        path = ROOT / file if file.startswith("tests/") else ROOT / "src/dualplane" / file
        assert path.is_file(), file
        assert not name or defined_in(ast.parse(path.read_text()), name), (file, name)


def members(cls):
    """What an instance of `cls` offers: the class's names, and the attributes that its methods assign."""
    trees = [ast.parse(inspect.getsource(base)) for base in cls.__mro__ if base is not object]
    targets = [node for tree in trees for node in ast.walk(tree) if isinstance(getattr(node, "ctx", None), ast.Store)]
    assigned = {node.attr for node in targets if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}
    return {*dir(cls), *assigned}


def public_names():
    """Each public name as the reference writes it. The owner tells `ctx.broadcast` from `dp.autograd.broadcast`."""
    owners = {
        "dp": dp.__all__,
        "dp.autograd": dp.autograd.__all__,
        "dp.testing": dp.testing.__all__,
        "ctx": members(dp.CommContext),
        "state": members(dp.State),
        "checkpoints": members(dp.Checkpoints),
        "per_rank": members(dp.PerRank),
        "loader": members(dp.ElasticLoader),
        "stream": members(dp.ElasticStream),
        "model": members(dp.DDP) - members(DistributedDataParallel),
    }
    found = {f"{owner}.{name}" for owner, names in owners.items() for name in names if not name.startswith("_")}
    return found - owners.keys()  # A module is named through its functions.


def names_in(reference):
    """The whole dotted names that begin a code span or a signature block. A use in a sample is no entry."""
    text = re.sub(r"^```python\n.*?^```", "", reference, flags=re.M | re.S)
    code = re.findall(r"^```py\n(.*?)^```|`([^`\n]+)`", text, flags=re.M | re.S)
    return {re.match(r"[\w.]*", block or span)[0] for block, span in code}


def test_the_reference_names_all_that_is_public():
    assert sorted(public_names() - names_in(REFERENCE.read_text())) == []


@pytest.mark.parametrize(
    "name", ["ctx.reduce", "ctx.rank", "ctx.all_gather", "dp.State", "state.commit", "loader.ends_step"]
)
def test_a_name_that_leaves_the_reference_is_missed(name):
    """Each of these is also part of a longer name, used in a sample, or assigned only on instances."""
    reference = re.sub(rf"`{re.escape(name)}\b", "`removed", REFERENCE.read_text())
    assert name in public_names() - names_in(reference)
