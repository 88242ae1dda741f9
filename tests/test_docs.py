"""The README and the docs: their Python blocks run, and their links lead somewhere.

A page's blocks run in order, as one program, in an empty directory, with the providers' variables
pointing at the loopback provider and REDIS_URL at a real Redis. A "postgresql://..." string stands
for an empty database on a real Postgres. A `toml` block whose first line names a file, as in
`# rates.toml`, is written to that file. A `text` block directly after a Python block is what that
block prints; in it, `...` stands for any text. A function named `test_...` is called.
"""

import contextvars
import io
import re
import sys
import textwrap
from collections import Counter
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "examples/README.md",
    *sorted(ROOT.glob("docs/*.md")),
]
FENCE = re.compile(r"^ *```(?P<language>\w*).*\n(?P<body>(?:.*\n)*?) *```$", re.MULTILINE)
POSTGRES_URL = re.compile(r'"postgres(?:ql)?://[^"]*"')
LINK = re.compile(r"\]\(([^)\s]+)|^\[[^\]]+\]: +(\S+)|\b(?:href|src)=\"([^\"]+)", re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


def case(page, marks=()):
    return pytest.param(page, id=page.relative_to(ROOT).as_posix(), marks=marks)


def run_blocks(page, namespace, get_postgres_url=None):
    text = read(page)
    for block in FENCE.finditer(text):
        body = textwrap.dedent(block["body"])
        line = text.count("\n", 0, block.start("body"))
        if block["language"] == "toml" and (name := re.match(r"# *([\w.-]+\.toml)\n", body)):
            Path(name[1]).write_text(body, encoding="utf-8")
        elif block["language"] == "python":
            body = POSTGRES_URL.sub(lambda _: repr(get_postgres_url()), body)
            with redirect_stdout(io.StringIO()) as printed:
                # The padding makes a traceback show the page's own lines.
                exec(compile("\n" * line + body, page, "exec"), namespace)
                for test in re.findall(r"^def (test_\w+)", body, re.MULTILINE):
                    namespace[test]()
            after = FENCE.match(text[block.end() :].lstrip("\n"))
            if after and after["language"] == "text":
                check_output(printed.getvalue(), after["body"], f"{page.name}:{line}")


def check_output(printed, shown, where):
    printed, shown = (
        "\n".join(map(str.rstrip, text.strip("\n").splitlines()))
        for text in (printed, textwrap.dedent(shown))
    )
    if not re.fullmatch(".*".join(map(re.escape, shown.split("..."))), printed, re.DOTALL):
        assert printed == shown, f"The block at {where} prints:\n{printed}"


def anchors_of(page):
    """As GitHub makes them from headings."""
    seen = Counter()
    for heading in re.findall(r"^#+ +(.+)", FENCE.sub("", read(page)), re.MULTILINE):
        words = re.sub(r"\]\([^)]*\)", "", heading.strip().lower())
        slug = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        yield f"{slug}-{seen[slug]}" if seen[slug] else slug
        seen[slug] += 1


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", read(page)))
    for link in map("".join, LINK.findall(prose)):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        has_anchor = url.fragment and target.suffix == ".md"
        if not target.exists() or (has_anchor and url.fragment not in anchors_of(target)):
            yield link


@pytest.fixture
def _services(page, provider, monkeypatch, request):
    variables = {
        "OPENAI_BASE_URL": provider.openai_url,
        "OPENAI_API_BASE": provider.openai_url,
        "OPENAI_API_KEY": "loopback",
        "ANTHROPIC_BASE_URL": provider.url,
        "ANTHROPIC_API_URL": provider.url,
        "ANTHROPIC_API_KEY": "loopback",
    }
    if "REDIS_URL" in read(page):
        variables["REDIS_URL"] = request.getfixturevalue("redis_url")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def _fresh_globals(page, monkeypatch):
    """A page starts from the frameworks' defaults, and what it sets is undone."""
    if "llama_index" in read(page):
        import llama_index.core

        settings = llama_index.core.Settings
        monkeypatch.setattr(settings, "__dict__", vars(type(settings)()))
        monkeypatch.setattr(llama_index.core, "global_handler", None)
        monkeypatch.setattr(llama_index.core, "global_tokenizer", None)
    if "langchain" in read(page):
        monkeypatch.setattr("langchain_core.globals._llm_cache", None)


@pytest.mark.parametrize(
    "page",
    [
        case(page, pytest.mark.executionkit_patterns if page.name == "executionkit.md" else ())
        for page in PAGES
        if "```python" in read(page)
    ],
)
@pytest.mark.usefixtures("_services", "_fresh_globals")
def test_a_page_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    program = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", program)
    # Only a page that names a Postgres asks for one, and is skipped where there is none.
    get_postgres_url = partial(request.getfixturevalue, "postgres_url")
    contextvars.copy_context().run(run_blocks, page, vars(program), get_postgres_url)


@pytest.mark.parametrize("page", [case(page) for page in PAGES])
def test_a_pages_links_resolve(page):
    assert list(broken_links(page)) == []


def test_wrong_output_is_caught(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = tmp_path / "page.md"
    blocks = (
        "```toml\n# a.toml\nsize = 12\n```\n"
        "```python\nfrom pathlib import Path\n```\n"
        "- In a list:\n\n  ```python\n  print(Path('a.toml').read_text())\n  ```\n\n"
    )
    page.write_text(blocks + "```text\n# a...\nsize = 12\n```\n")
    run_blocks(page, {})

    page.write_text(blocks + "```text\n# a...\nsize = 1\n```\n")
    with pytest.raises(AssertionError, match=r"page\.md:10 prints"):
        run_blocks(page, {})


def test_a_pages_own_test_is_run_on_the_given_postgres(tmp_path):
    page = tmp_path / "page.md"
    page.write_text('```python\ndef test_url():\n    assert "postgresql://db/app" == "ours"\n```\n')
    run_blocks(page, {}, lambda: "ours")

    with pytest.raises(AssertionError):
        run_blocks(page, {}, lambda: "another")


def test_broken_links_are_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `max_cost` cap, again\n```python\n# comment\n```\n"
        "[a](#the-max_cost-cap-again) [b](page.md#comment) ![c](gone.svg) `[d](code)`\n"
    )
    assert list(broken_links(page)) == ["page.md#comment", "gone.svg"]
