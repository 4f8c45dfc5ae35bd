"""The manual points only at what exists, and its commands and manifests work as they stand."""

import argparse
import itertools
import re
import shlex
import textwrap

import pytest
import yaml

from devcluster.setup.cache import CHECKOUT
from kvseal import cli
from kvseal_operator import kubectl
from kvseal_operator.kubectl.validation import judge
from tests.support import manual
from tests.support.manual import FENCE

README = CHECKOUT / "README.md"
MANUAL = [README, *sorted((CHECKOUT / "docs").glob("*.md"))]
PAGES = [*MANUAL, CHECKOUT / "CHANGELOG.md"]
PROGRAMS = {
    ("kubectl", "kvseal"): kubectl.main,
    ("kvseal",): cli._run,
    ("python3", "-m", "kvseal.cli"): cli._run,
}
HEREDOC = re.compile(r"(?ms)<<YAML\n(.*?)^YAML")


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", FENCE.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(target, anchor):
    return target.exists() and (not anchor or anchor in anchors(target))


def blocks(page, language):
    sections = manual.blocks(page, language).values()
    return [textwrap.dedent(text) for section in sections for text in section]


def commands(script):
    """The words of each simple command, less its redirections."""
    for line in HEREDOC.sub("", script).replace("\\\n", " ").replace("|\n", "| ").splitlines():
        words = shlex.split(line, comments=True)
        for is_joint, command in itertools.groupby(words, lambda word: word in ("|", "&&")):
            if not is_joint:
                yield list(itertools.takewhile(lambda word: word != ">", command))


def typed(page):
    # A jq program runs over several lines, and holds no command.
    scripts = (re.sub(r"(?s)jq [^']*'.*?'", "jq", text) for text in blocks(page, "sh"))
    return [command for script in scripts for command in commands(script)]


def ours(command):
    """The entry point and its arguments, if kvseal's command is this one or is wrapped in it."""
    for start, (name, main) in itertools.product(range(len(command)), PROGRAMS.items()):
        runs = start == 0 or command[start - 1] in ("--", "-r")
        if runs and tuple(command[start : start + len(name)]) == name:
            return main, command[start + len(name) :]
    return None


def each(find):
    cases = [(page, found) for page in MANUAL for found in find(page)]
    assert cases
    return pytest.mark.parametrize(
        "found", [found for _, found in cases], ids=[page.stem for page, _ in cases]
    )


@pytest.fixture
def complaint(monkeypatch, capsys):
    """What the real parser says against a command, which is stopped before it runs."""
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, arguments):
        parse(parser, arguments)
        raise SystemExit(0)

    def ask(command):
        main, arguments = ours(command)
        with pytest.raises(SystemExit):
            main(arguments)
        return capsys.readouterr().err.rpartition("error: ")[2]

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    return ask


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text())
    assert [
        f"{path}#{anchor}"
        for path, anchor in links
        if not leads_somewhere(page.parent / path if path else page, anchor)
    ] == []


def test_every_page_that_the_code_names_exists():
    folders = ("benchmarks", "charts", "devcluster", "examples", "operator", "runtime", "tests")
    files = [CHECKOUT / "Makefile", *(p for f in folders for p in (CHECKOUT / f).rglob("*"))]
    named = {
        pointer
        for file in files
        if file.suffix in ("", ".py", ".yaml", ".txt", ".ts") and file.is_file()
        for pointer in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", file.read_text(errors="ignore"))
    }
    assert named
    assert [(path, at) for path, at in named if not leads_somewhere(CHECKOUT / path, at)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in MANUAL[1:] if f"docs/{page.name}" not in README.read_text()] == []


def test_every_test_that_the_threat_model_names_exists():
    sources = "".join(path.read_text() for path in (CHECKOUT / "tests").rglob("*.py"))
    named = re.findall(r"`(test_\w+)`", (CHECKOUT / "docs" / "threat-model.md").read_text())
    assert named
    assert [name for name in named if f"def {name}(" not in sources] == []


@each(lambda page: filter(ours, typed(page)))
def test_every_command_passes_its_parser(found, complaint):
    assert complaint(found) == ""


def test_a_misspelt_flag_would_be_noticed(complaint):
    assert "--emergncy" in complaint(["kubectl", "kvseal", "rotate", "chat", "--emergncy"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_command_in_a_sentence_lacks_at_most_its_arguments(page, complaint):
    spans = re.findall(r"`((?:kubectl )?kvseal [^`]+)`", FENCE.sub("", page.read_text()))
    said = {span: complaint(next(commands(span))) for span in set(spans)}
    lacking = re.compile("required|expected one argument")
    assert {span: text for span, text in said.items() if text and not lacking.search(text)} == {}


def needs_no_cluster(command):
    offline = command[:2] == ["kubectl", "kvseal"] and command[2] in (
        "validate",
        "render",
        "import",
    )
    return offline and any(word == "serve" or word.startswith("examples/") for word in command)


@each(lambda page: filter(needs_no_cluster, typed(page)))
def test_every_command_that_needs_no_cluster_succeeds(found, monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    assert kubectl.main(found[2:]) == 0


def test_every_target_value_and_file_that_a_command_names_exists():
    targets = re.findall(r"(?m)^([\w -]+):", (CHECKOUT / "Makefile").read_text())
    values = yaml.safe_load((CHECKOUT / "charts/kvseal/values.yaml").read_text())
    for command in itertools.chain.from_iterable(map(typed, MANUAL)):
        if command[0] == "make":
            assert command[1] in " ".join(targets).split()
        for before, word in itertools.pairwise(command):
            if word.startswith(("examples/", "charts/")):
                assert (CHECKOUT / word).exists()
            if before == "--set":
                section, name = word.partition("=")[0].split(".")[:2]
                assert name in values[section]


def manifests(page):
    texts = blocks(page, "yaml") + HEREDOC.findall(page.read_text())
    return [yaml.safe_load(text) for text in texts]


def merged(base, part):
    """A page shows only the part that it changes. A resource has one kind of identity."""
    sections = {key for key in part if key != "identity" and isinstance(base.get(key), dict)}
    return base | part | {key: merged(base[key], part[key]) for key in sections}


@each(manifests)
def test_every_manifest_is_valid(found):
    whole = found if "kind" in found else merged(manifests(README)[0], found)
    assert judge(whole).problems == []
