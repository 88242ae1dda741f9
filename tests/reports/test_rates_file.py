import re
from decimal import Decimal

import pytest

from executionkit_integrations import CostWarning, Rates, load_rates

FILE = """\
unit = "per_million"

[models."gpt-4.1"]
input = 2.5
output = 10
per_search = 0.01
stated_cost = true
long_context.200_000 = { input = 5, output = 15 }

[models."gpt-4.1".service_tiers]
flex = 0.5
priority = { input = 4, output = 16, long_context.200000 = { input = 8, output = 24 } }
"""
EXPECTED = {
    "gpt-4.1": Rates(
        input=2.5e-6,
        output=10e-6,
        per_search=0.01,
        stated_cost=True,
        long_context={200_000: Rates(input=5e-6, output=15e-6)},
        service_tiers={
            "flex": 0.5,
            "priority": Rates(
                input=4e-6, output=16e-6, long_context={200_000: Rates(input=8e-6, output=24e-6)}
            ),
        },
    )
}
MODEL = 'unit = "per_million"\n[models.m]\ninput = 1\noutput = 2\n'

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def load(tmp_path):
    def write_and_load(content):
        path = tmp_path / "rates.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_rates(path)

    return write_and_load


@pytest.mark.parametrize(
    "content",
    [
        FILE,
        "\ufeff" + FILE,
        FILE.replace("\n", "\r\n"),
        FILE.replace("\n", "\r"),
        re.sub(r"= ([\d.]+)", r'= "\1"', FILE),
    ],
    ids=["plain", "byte-order mark", "CRLF", "CR", "quoted numbers"],
)
def test_files_as_people_save_them_read_the_same(load, content):
    assert load(content) == EXPECTED


def test_decimals_stay_exact_in_either_unit(load):
    digits = "0.12345678901234567890123456789012"
    assert load(MODEL.replace("= 1", f"= {digits}"))["m"].input == Decimal(f"{digits}e-6")
    rates = load('unit = "per_token"\n[models.m]\ninput = 1e-7\noutput = 0')
    assert rates == {"m": Rates(input="0.0000001", output=0)}


def test_prices_that_look_like_the_other_unit_are_warned_about(load):
    with pytest.warns(CostWarning, match=r"rates.toml, model 'm': input=1 .* per-million") as given:
        load(MODEL.replace("per_million", "per_token").replace("= 2", "= 0"))
    assert len(given) == 1
    with pytest.warns(CostWarning, match=r"model 'm': input=0.000003 .* looks like a per-token"):
        load(MODEL.replace("= 1", "= 3e-6"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cache_raed = 1", "cache_raed is not a known key. Did you mean cache_read?"),
        ("colour = 1", "colour is not a known key. The keys here are: input, output,"),
        ("long_contxt.1 = {}", "long_contxt is not a known key. Did you mean long_context?"),
        ("cache_read = true", "cache_read must be a number, not true or false."),
        ("cache_read = [1]", "cache_read must be a number, not a list."),
        ("cache_read = 2031-01-01", "cache_read must be a number, not a date."),
        ("cache_read = -1", "cache_read must be finite and not negative"),
        ("cache_read = nan", "cache_read must be finite and not negative"),
        ("cache_read = 1e99", "cache_read must be at most"),
        ('cache_read = "1,5"', "cache_read must be a plain number such as 0.50"),
        ('per_search = "$1"', "per_search must be a plain number such as 0.50"),
        ('stated_cost = "false"', "stated_cost must be true or false"),
        ("long_context = 5", "long_context must have a table of rates"),
        ("long_context.200k = {}", "long_context.200k is not a tier."),
        ("long_context.9 = {input = 1}", "long_context.9.output is missing."),
        ("long_context.9 = {stated_cost = true}", "long_context.9.stated_cost is not a known key"),
        ("long_context = {10 = {input = 1, output = 1}, 1_0 = {}}", "long_context.1_0 is given tw"),
        ("service_tiers = 0.5", "service_tiers must be a table by tier"),
        ("service_tiers.flex = -1", "service_tiers.flex must be finite and not negative"),
    ],
)
def test_a_bad_key_names_the_file_the_model_and_the_key(load, line, message):
    with pytest.raises(ValueError, match=re.escape(f"rates.toml, model 'm': {message}")):
        load(MODEL + line)


@pytest.mark.parametrize("name", ["gpt-4.1", "m.1", "us.anthropic.claude-3.5-sonnet"])
def test_a_dotted_name_without_quotes_gets_its_fix(load, name):
    with pytest.raises(ValueError, match=re.escape(f'needs quotes: write [models."{name}"].')):
        load(f"{MODEL}[models.{name}]\ninput = 1\noutput = 2")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "unit is missing"),
        ("[models.m]\ninput = 1\noutput = 2", "unit is missing"),
        (MODEL.replace("per_million", "per_1k"), "unit cannot be 'per_1k'"),
        (MODEL.replace('"', ""), 'Write unit = "per_million" or'),
        (MODEL.replace("models", "model"), "'model' is not a top-level key. Did you mean models?"),
        (MODEL.replace("[models.m]", "[[models]]"), 'models must have a [models."name"] table'),
        ('unit = "per_token"\nmodels.m = 1', "model 'm': write its rates as a table"),
        (MODEL.replace(".m]", '."m "]'), "a name cannot be empty, or start or end with a space"),
        (MODEL.replace(".m]", ".openai/gpt-4o]"), "A model's name goes in straight quotes"),
        (MODEL.replace("= 1", "= 1,5"), "In [models.m], input must be a plain number"),
        (MODEL.replace("= 2\n", "= $2"), "In [models.m], output must be a plain number"),
        (MODEL.replace("= 1", "=\xa01"), "has the character NO-BREAK SPACE"),
        (MODEL.replace('"', "\u201d"), "has the character RIGHT DOUBLE QUOTATION MARK"),
        (f"```toml\n{MODEL}```", "Remove the Markdown fence"),
        (MODEL + "[models.m]", "Give each model and each key once."),
        (MODEL.encode("utf-16"), "is not UTF-8 text. Save it as UTF-8."),
        (MODEL + "#" * 1_000_000, "has more than 1,000,000 characters"),
        ("a." * 100_000 + "a = 1", "has a line with more than 200 dots"),
        ("a = " + "[" * 100_000, "nested too deep"),
        ("a = 1e" + "9" * 30, "a number too long"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_a_bad_file_is_named_with_the_cause(load, content, message):
    with pytest.raises(ValueError, match=rf"rates\.toml.*{re.escape(message)}"):
        load(content)


@pytest.mark.parametrize(
    "content",
    [
        '{"gpt-4o": {"input": 2.5, "output": 10}}',
        "[" + '{"model": "gpt-4.1", "input": 2.5},' * 40_000 + "{}]",
        "gpt-4o:\n  input: 2.5\n  output: 10\n",
        "model;input;output\r\ngpt-4o;2,5;10\r\n",
        b"PK\x03\x04\xff\xfe",
    ],
    ids=["json", "large json", "yaml", "csv", "workbook"],
)
def test_another_format_is_shown_the_form_of_toml(load, content):
    with pytest.raises(ValueError, match="must be TOML") as caught:
        load(content)
    form = str(caught.value).partition("in this form:")[2]
    assert load(form) == {"gpt-4o": Rates.per_million(input=2.5, output=10)}


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.toml"):
        load_rates(tmp_path / "absent.toml")


def test_the_file_takes_every_rate_and_warns_once_for_a_model(load):
    names = ("cache_read_audio", "cache_write_12h", "image_input", "router_input")
    rates = load(MODEL + "".join(f"{name} = 3\n" for name in names))
    assert rates == {"m": Rates.per_million(input=1, output=2, **dict.fromkeys(names, 3))}
    with pytest.warns(CostWarning, match="per-token") as given:
        load(MODEL.replace("= 1", "= 3e-6").replace("= 2", "= 9e-6"))
    assert len(given) == 1
