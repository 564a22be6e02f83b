"""The manual's examples, the demo and the wheel, used as a newcomer would."""

import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import matplotlib
import pytest

from adv_core import load_run
from adv_core.cli import main
from adv_core.config import flatten
from adv_docgan import config as documents
from adv_lm import language, nmt
from experiments import tables
from tests.adv_lm.gpt.reference import write_model
from tests.adv_lm.llama.reference import write_model as write_llama
from tests.models import write_data
from tests.support import COMMAND, IS_JAX_PINNED, ROOT, logged

MANUAL = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [page for page in MANUAL if page.name != "bodies.md"]  # which has a test of its own


def blocks(page, kind):
    return re.findall(rf"^```{kind}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", MANUAL, ids=lambda p: p.name)
def test_every_relative_link_and_anchor_resolves(page):
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^\s)"]+)', prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def tabled_defaults(page):
    """The defaults in a page's tables of keys. In a row, `.b` after `section.a` is `section.b`."""
    found = re.findall(r"^\| key \| default .*\n.*\n((?:\|.*\n)+)", prose(page), re.M)
    defaults = {}
    for row in "".join(found).splitlines():
        keys, texts = (re.findall("`(.*?)`", cell) for cell in row.split("|")[1:3])
        section = keys[0].partition(".")[0]
        for key, text in zip(keys, texts, strict=True):
            name = section + key if key.startswith(".") else key
            try:
                defaults[name] = ast.literal_eval(text)
            except ValueError:  # a bare word
                defaults[name] = text
    return defaults


@pytest.mark.parametrize(
    ("task", "pages"),
    [(language, ["language", "transformers"]), (nmt, ["translation"]), (documents, ["documents"])],
    ids=["language", "translation", "documents"],
)
def test_the_tables_of_keys_give_every_key_with_its_default(task, pages):
    tabled = {}
    for name in ["reference", *pages]:
        tabled |= tabled_defaults(ROOT / "docs" / f"{name}.md")
    defaults = flatten(task.default_config())
    del defaults["task"]  # which no user sets
    tabled = {key: value for key, value in tabled.items() if value != {}}  # an empty section
    assert tabled == defaults


@pytest.mark.slow
@pytest.mark.parametrize("named", [True, False], ids=["named corpora", "own files"])
def test_the_manuals_commands_run_at_tiny(named, request, corpus, tmp_path, monkeypatch, capsys):
    script = "".join(block for page in PAGES for block in blocks(page, "bash"))
    script = script.replace("python launch/main.py ", "advtext ")
    script = script.replace("=configs/", f"={ROOT}/configs/")
    script = script.replace("distilbert/distilgpt2", str(write_model(tmp_path / "pretrained")))
    llama = write_llama(tmp_path / "llama")
    script = script.replace("--config=llama", f"--config=llama --config.model.pretrained={llama}")
    commands = re.sub(r"(--config=\S+)", r"\1:tiny", script).splitlines()
    on_named_corpus = [command for command in commands if re.search("wt2|ptb|news20", command)]
    if named:
        monkeypatch.setenv("ADVTEXT_DATA", str(request.getfixturevalue("real_data")))
    monkeypatch.chdir(tmp_path)
    shutil.copy(corpus, "my.txt")
    write_data("nmt", tmp_path)
    (tmp_path / "lines.txt").write_text("One line.\nAnd another.\n")
    things = ("card", "phone", "wallet", "key", "bag", "coat", "bike", "watch", "ring", "book")
    events = ("stolen", "lost", "found", "broken")
    rows = [f"{x}-{y},my {x} was {y},{y}\n" for x in things for y in events]
    (tmp_path / "requests.csv").write_text("ticket,text,label\n" + "".join(rows) + rows[0])
    shutil.copy(ROOT / "examples" / "rare_words.py", tmp_path)
    shutil.copy("lines.txt", "prompts.txt")
    chats = [{"prompt": f"my {x}", "response": y} for x in things for y in events]
    (tmp_path / "chats.jsonl").write_text("".join(f"{json.dumps(chat)}\n" for chat in chats))
    (tmp_path / "german.txt").write_text("dreihundertzwölf\n", encoding="utf-8")
    chosen = [command for command in commands if (command in on_named_corpus) == named]
    assert chosen
    for command in chosen:
        assert command.startswith("advtext ")
        main(shlex.split(command, comments=True)[1:])
        assert capsys.readouterr().out


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_manuals_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(blocks(page, "python")), {})


def test_the_manuals_new_task_learns_alike_on_eight_devices_and_has_its_commands(
    corpus, tmp_path, monkeypatch, use_devices, capsys
):
    page, installed = ROOT / "docs" / "tasks.md", tmp_path / "bigrams-1.dist-info"
    example = shutil.copytree(ROOT / "examples" / "bigrams", tmp_path / "examples" / "bigrams")
    groups = tomllib.loads((example / "pyproject.toml").read_text())["project"]["entry-points"]
    installed.mkdir()
    (installed / "entry_points.txt").write_text(
        "".join(f"[{group}]\nbigrams = {entries['bigrams']}\n" for group, entries in groups.items())
    )
    shutil.copy(corpus, tmp_path / "my.txt")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(example)
    monkeypatch.chdir(tmp_path)
    _, *commands = blocks(page, "sh")[0].splitlines()  # the first installs it
    train, report, follow = (shlex.split(line)[1:] for line in commands)
    main(train)
    main(report)
    capsys.readouterr()
    main(follow)
    assert json.loads(capsys.readouterr().out) == {"byte": ord("e")}
    use_devices(8)
    main([*train[:-1], "--workdir=eight", "--config.max_steps=100"])
    one = {line["step"]: line.get("valid_loss") for line in logged("runs/bigrams")}
    assert load_run("eight").results["valid_loss"] == pytest.approx(one[100], rel=1e-4)
    assert one[300] < 2.5  # an untrained model's is ln 256 = 5.5
    assert "valid_loss" in (tmp_path / "runs" / "bigrams" / "report.html").read_text("utf-8")


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
@pytest.mark.slow
def test_a_notebook_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    cells, names = json.loads(path.read_bytes())["cells"], {}
    for code in ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"):
        if "import nnx" in code and not IS_JAX_PINNED:  # NNX uses JAX's private names
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        exec(code, names)


@pytest.mark.parametrize("module", ["adv_lm.losses", "adv_docgan.losses"])
def test_importing_the_losses_loads_no_heavy_library(module):
    code = f"import sys, {module}; print(*{{name.split('.')[0] for name in sys.modules}})"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    heavy = {"adv_core", "flax", "matplotlib", "orbax", "sklearn", "tensorflow_datasets"}
    assert "jax" in loaded
    assert not loaded & heavy


@pytest.mark.parametrize("path", tables.PAGES, ids=lambda p: p.name)
def test_a_pages_tables_are_those_of_the_recorded_runs(path):
    page = path.read_text(encoding="utf-8")
    assert " -->\n\n| " in page
    assert tables.refreshed(page) == page, "run python -m experiments.tables"


@pytest.mark.slow
def test_the_demo_learns_real_english(tmp_path):
    subprocess.run([*COMMAND, "--config=lm", f"--workdir={tmp_path}"], check=True)
    run = load_run(tmp_path)
    assert run.results["valid_bits_per_byte"] < 1.8  # an untrained model's is over 3
    assert "<unk>" not in run.generate("If the object")


@pytest.mark.slow
def test_the_wheel_holds_only_our_packages_and_trains_a_shipped_config(tmp_path):
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={site}"]
    subprocess.run([*pip, ROOT], check=True)
    assert {path.name[:3] for path in site.iterdir()} == {"adv", "bin"}
    assert (site / "adv_core" / "shipped_configs" / "lm.py").exists()
    command = [site / "bin" / "advtext", "--config=lm:tiny", "--config.max_steps=2"]
    out = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert json.loads(out)["step"] == 2
