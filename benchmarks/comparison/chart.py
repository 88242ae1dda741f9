"""The comparison as an SVG. It has a background of its own, for light and dark pages alike."""

from html import escape

from .outcome import TOLERANCE
from .workload import CAP

INK, FAINT, BILL, REPORTED, FAULT = "#1f2328", "#59636e", "#0b62c4", "#a5c8f0", "#c62828"
WRONG_REPORT = "#f0a35e"
MARGIN, LABELS, COLUMN, LONGEST_BAR = 20, 185, 150, 104
TOP, ROW, BAR = 134, 40, 12


def draw(contenders, outcomes) -> str:
    """`outcomes` has a list for each scenario, in the order of `contenders`."""
    width, bottom = 2 * MARGIN + LABELS + COLUMN * len(contenders), TOP + ROW * len(outcomes)
    scale = LONGEST_BAR / max(max(o.bill, o.reported) for row in outcomes.values() for o in row)
    title = f"What was billed and reported under a cap of {CAP * 100:g} cents (the dashed line)"
    parts = [
        f"<title>{title}</title>",
        _box(0, 0, width, bottom + MARGIN, "#fff"),
        _text(MARGIN, 32, title, size=17, weight="bold"),
        *_legend(),
    ]
    for place, name in enumerate(outcomes):
        y = TOP + place * ROW
        if place % 2 == 0:
            parts.append(_box(MARGIN / 2, y, width - MARGIN, ROW, "#f3f5f7"))
        parts.append(_text(MARGIN, y + 24, name))
    for column, contender in enumerate(contenders):
        x = MARGIN + LABELS + column * COLUMN
        parts += _heading(x, contender)
        parts.append(
            f'<path d="M{x + CAP * scale:.1f} {TOP}V{bottom}" stroke="{FAINT}" '
            'stroke-dasharray="3 3"/>'
        )
        for place, row in enumerate(outcomes.values()):
            parts += _bars(x, TOP + place * ROW + 7, row[column], scale)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + MARGIN}" '
            f'width="{width}" role="img" font-family="Helvetica, Arial, DejaVu Sans, sans-serif">',
            *parts,
            "</svg>\n",
        ]
    )


def _legend():
    for x, colour, meaning in (
        (0, BILL, "Bill"),
        (70, FAULT, "Bill, a call or more past the cap"),
        (310, REPORTED, "Reported (≈ if it says it is an estimate)"),
        (590, WRONG_REPORT, f"Reported, over {TOLERANCE:.0%} off the bill"),
    ):
        yield _box(MARGIN + x, 48, BAR, BAR, colour)
        yield _text(MARGIN + x + 18, 58, meaning, FAINT)


def _heading(x, contender):
    yield _text(x, TOP - 42, contender.framework, FAINT)
    # The longest name needs two lines.
    for line, part in enumerate(contender.name.replace("Callback", "\nCallback").splitlines()):
        yield _text(x, TOP - 25 + 15 * line, part, size=11.5, weight="bold")


def _bars(x, y, outcome, scale):
    colours = (
        BILL if outcome.held_the_cap else FAULT,
        REPORTED if outcome.is_near_the_bill else WRONG_REPORT,
    )
    for amount, colour, label in zip(outcome[:2], colours, outcome.in_cents, strict=True):
        yield _box(x, y, max(amount * scale, 2), BAR, colour)
        yield _text(x + max(amount, CAP) * scale + 5, y + 10, label, size=11)
        y += BAR + 2


def _box(x, y, width, height, colour):
    return f'<rect x="{x:g}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(x, y, text, colour=INK, size=12, weight="normal"):
    style = f'fill="{colour}" font-size="{size}" font-weight="{weight}"'
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(text)}</text>'
