"""Amounts of money: integers of 1e-12 inside, so that sums are exact."""

from decimal import Context, Decimal, InvalidOperation

Amount = float | int | str | Decimal

SCALE = 10**12
LARGEST_AMOUNT = 10**15

# Our own context: the application's may round to fewer digits.
EXACT = Context(prec=80)


def parse_amount(value: object, argument: str) -> Decimal:
    """Read an amount that a user gave. A float means its shortest decimal form."""
    if isinstance(value, bool) or not isinstance(value, Amount):
        raise TypeError(
            f"{argument} must be a number (float, int, str or Decimal), not {type(value).__name__}."
        )
    try:
        amount = Decimal(str(value) if isinstance(value, float) else value)
    except InvalidOperation:
        raise ValueError(
            f"{argument} must be a plain number such as 0.50, with a decimal point and no "
            f"currency sign, not {value!r:.40}."
        ) from None
    if not amount.is_finite() or amount < 0:
        raise ValueError(f"{argument} must be finite and not negative, not {amount}.")
    if amount > LARGEST_AMOUNT:
        raise ValueError(f"{argument} must be at most {LARGEST_AMOUNT:.0e}, not {amount:.3e}.")
    return amount


def to_units(value: object, argument: str) -> int:
    """Convert to the nearest 1e-12. Something never becomes nothing."""
    amount = parse_amount(value, argument)
    return max(round(amount.scaleb(12, EXACT)), 1) if amount else 0


def to_float(units: int) -> float:
    return units / SCALE


def to_decimal(units: int) -> Decimal:
    whole, fraction = divmod(abs(units), SCALE)
    return Decimal(f"{'-' * (units < 0)}{whole}.{fraction:012d}".rstrip("0"))


def format_amount(units: int) -> str:
    """Two decimals, and up to six significant digits where there are more."""
    amount = to_decimal(units)
    whole, _, fraction = f"{amount:.{max(2, 5 - amount.adjusted())}f}".partition(".")
    return f"{whole}.{fraction.rstrip('0'):0<2}"


def format_share(ratio: float) -> str:
    """A whole percentage. Something never shows as 0%, nor less than all as 100%."""
    if 0 < ratio < 0.01:
        return "<1%"
    return "99%" if 0.99 < ratio < 1 else f"{ratio:,.0%}"
