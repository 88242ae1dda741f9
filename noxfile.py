"""The project's checks. `nox` runs the quick ones, and `nox -t matrix` the rest."""

import os
import shutil
import tempfile
import zipfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.error_on_missing_interpreters = True
os.environ.setdefault("UV_LINK_MODE", "copy")
# Many tests start a process, which would otherwise compile both frameworks again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

ROOT = Path(__file__).parent.resolve()
PACKAGE = "executionkit_integrations"
EXTRAS = list(nox.project.load_toml(ROOT / "pyproject.toml")["project"]["optional-dependencies"])
EVERYTHING = ("--editable", f".[{','.join(EXTRAS)}]")
QUICKSTART_EXTRAS = "agents,llama-index"
OLDEST_PYTHON, *NEWER_PYTHONS = ["3.11", "3.12", "3.13", "3.14", "3.15"]
QUICK = ("-m", "not matrix")
# These lean on threads, finalizers and event loops, which change from one Python to the next.
INTERPRETER_TESTS = [
    *("tests/core", "tests/defaults", "tests/executionkit"),
    *("tests/langchain/test_endings.py", "tests/langchain/test_interrupts.py"),
    *("tests/llama_index/test_streams.py", "tests/llama_index/test_interrupts.py"),
    *("-k", "not postgres and not redis", *QUICK),
]

matrix = {"default": False, "tags": ["matrix"]}


@nox.session
def lint(session):
    """Check the style and format of all the code."""
    session.install("--group", "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def types(session):
    """Check the package's types, strictly."""
    session.install(*EVERYTHING, "--group", "types")
    session.run("mypy")


@nox.session
def imports(session):
    """Check that imports point down, and that the core imports no framework."""
    session.install("--group", "lint")
    session.run("lint-imports", "--no-cache", "--no-logo")


@nox.session
def tests(session):
    """Run the quick tests, or those that arguments after `--` choose."""
    session.install(*EVERYTHING, "--group", "test")
    if session.posargs or not os.environ.get("REAL_MODEL_URL"):
        run_pytest(session, *session.posargs or QUICK)
        return
    run_pytest(session, "--ignore=tests/real_model", *QUICK)
    # One at a time: the server's counters cover all its clients, and it needs every core.
    session.run("pytest", "tests/real_model")


@nox.session(**matrix)
def llama_index_anthropic(session):
    """Run the tests of LlamaIndex's Anthropic package, which needs an older SDK."""
    session.install("--editable", ".[llama-index]", "--group", "test-llama-index-anthropic")
    session.run("pytest", "tests/llama_index_anthropic")


@nox.session(python=OLDEST_PYTHON, **matrix)
def neighbours(session):
    """Run the tests that need other people's packages, such as providers' own and tracers."""
    session.install(*EVERYTHING, "--group", "test-neighbours")
    run_pytest(session, *session.posargs or ["tests/neighbours"])


@nox.session(python=NEWER_PYTHONS, **matrix)
def pythons(session):
    """Run all the tests on the newest Python, and INTERPRETER_TESTS on those in between."""
    session.install(*EVERYTHING, "--group", "test")
    chosen = [] if session.python == NEWER_PYTHONS[-1] else INTERPRETER_TESTS
    run_pytest(session, "--ignore=tests/real_model", *session.posargs or chosen)


@nox.session(python=OLDEST_PYTHON, **matrix)
def oldest(session):
    """Run the adapters' and stores' tests on the oldest releases that the extras allow."""
    pins = str(Path(session.create_tmp(), "oldest.txt"))
    lowest = ["--all-extras", "--no-deps", "--resolution=lowest-direct", "--upgrade"]
    session.run("uv", "pip", "compile", "pyproject.toml", *lowest, "--output-file", pins)
    session.install(*EVERYTHING, "--group", "test-frameworks", "--constraints", pins)
    chosen = ["tests/langchain", "tests/llama_index", "tests/answers", "tests/stores", *QUICK]
    run_pytest(session, *session.posargs or [*chosen, "-k", "not gemini"])


@nox.session(**matrix)
@nox.parametrize("extra", ["", *EXTRAS], ids=["bare", *EXTRAS])
def installs(session, extra):
    """Install one extra, or none: its part must work, and the others must name their extra."""
    session.install("--reinstall-package", PACKAGE, f".[{extra}]" if extra else ".")
    session.run("python", "tests/installs/smoke.py", *extra.split())


@nox.session(**matrix)
def wheel(session):
    """Build the wheel from the sdist, check its files, and run the quickstart on it."""
    with tempfile.TemporaryDirectory() as directory:
        session.run("uv", "build", "--out-dir", directory)
        [built] = Path(directory).glob("*.whl")
        needed = {
            path.relative_to(ROOT).as_posix()
            for path in (ROOT / PACKAGE).rglob("*")
            if path.suffix in (".py", ".lua", ".html")
        }
        with zipfile.ZipFile(built) as archive:
            if missing := {f"{PACKAGE}/py.typed", *needed} - set(archive.namelist()):
                session.error(f"The wheel lacks {sorted(missing)}.")
        run_quickstart(session, built.as_uri())


@nox.session(**matrix)
def git_install(session):
    """Install the last commit from a git URL, and run the quickstart on it."""
    run_quickstart(session, f"git+{ROOT.as_uri()}")


@nox.session(default=False)
def langchain_core_tests(session):
    """Run langchain-core's own unit tests with a handler active. `--` passes options to pytest."""
    session.install("--editable", ".[langchain]", "pip")
    show_version = "import langchain_core; print(langchain_core.__version__)"
    release = f"langchain-core=={session.run('python', '-c', show_version, silent=True).strip()}"
    with tempfile.TemporaryDirectory() as directory:
        source_only = ["--no-deps", "--no-binary=langchain-core"]
        session.run("pip", "download", "--quiet", *source_only, f"--dest={directory}", release)
        [archive] = Path(directory).glob("*.tar.gz")
        session.run("tar", "-xf", str(archive), "-C", directory, external=True)
        with session.chdir(str(archive).removesuffix(".tar.gz")):
            # Its pyproject.toml points at sibling folders that only its repository has.
            session.install("--no-sources", "--group", "test", release)
            session.run(
                *("pytest", "tests/unit_tests", "-p", "under_a_handler", "-q", "-rfExX"),
                *("--benchmark-disable", "--disable-socket", "--allow-unix-socket"),
                "--ignore-glob=*/test_ssrf_*",  # These check URLs, and call no model or tool.
                *session.posargs,
                env={"PYTHONPATH": str(ROOT / "tests/upstream")},
            )


@nox.session(default=False)
def benchmarks(session):
    """Print the tables of docs/benchmarks.md. Name some after `--`, or pass `--help` there."""
    session.install(*EVERYTHING, "--group", "test")
    session.run("python", "-m", "benchmarks", *session.posargs)


def run_pytest(session, *arguments):
    # Each worker imports both frameworks, so beyond a few they cost more than they save.
    workers = min(max(os.cpu_count() or 2, 2), 6)
    session.run("pytest", f"--numprocesses={workers}", "--dist=worksteal", *arguments)


def run_quickstart(session, url):
    """Run outside the checkout, where only the installed package can be imported."""
    session.install(f"executionkit-integrations[{QUICKSTART_EXTRAS}] @ {url}")
    with tempfile.TemporaryDirectory() as directory, session.chdir(directory):
        shutil.copytree(ROOT / "examples", "examples")
        session.run("python", "examples/quickstart.py", env={"PYTHONPATH": None})
