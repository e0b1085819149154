"""Parse dates and times in any common format as UTC microseconds. The default zone is UTC."""

import contextlib
import datetime
import re
from collections.abc import Collection

import dateutil.parser
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.tables.numbers import try_cast

TIMESTAMP_TYPE = pa.timestamp("us", "UTC")
_DAY_OR_MONTH_FIRST = r"^(?P<first>\d{1,2})[/.-](?P<second>\d{1,2})[/.-](?P<year>\d{4}|\d\d)"
_YEAR_FIRST = r"^\d{4}[/.-]\d\d?[/.-]\d\d?([T ]\d\d?:\d\d(:[0-5]\d(\.\d+)?)?)?$"
_NUMBER = r"^-?\d+([.,]\d+)?$"
_PACKED = {
    "short": r"^((19|20)\d\d|9999)\d{4}$",
    "long": r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d([0-5]\d){0,2}$",
}
"""Dates such as 20240305 and 2024030509[30[00]], which could also be epoch times."""
_SERIAL = r"^[2-7]\d{4}([.,]\d+)?$"  # A spreadsheet's count of days.
_PERIOD = r"^(?:([1-9]\d{3})|((?:19|20)\d\d)(0[1-9]|1[0-2])|(\d{4})[-/](0?[1-9]|1[0-2]))$"
"""A year or a month: 2004, 200403 or 2004-03."""
_OFFSET_AFTER_UTC = r"(?i)(:\d\d(?:\.\d+)?(?: ?[AP]M)?) ?\(?(?:UTC|GMT|UT|Z) ?([+-][\d:]+)\)?"
_PROBE_DEFAULTS = datetime.datetime(2001, 1, 1), datetime.datetime(2002, 2, 2)


def collect_date_evidence(values: pa.Array, allows_periods: bool = False) -> dict[str, str]:
    """Return one example of each category in `values` that determines the date format.

    "dmy" and "mdy" are dates that are valid only in that order, and "either" is 01/02/2024. "short"
    and "long" are numbers that are not dates, so all numbers of that size are epoch times.
    """
    text = _as_text(values)
    parts = pc.extract_regex(text, _DAY_OR_MONTH_FIRST)
    dates = text.filter(parts.is_valid())
    parts = parts.drop_null()
    first, second = (parts.field(i).cast(pa.int8()).to_numpy() for i in (0, 1))
    numbers = _mask_non_matching(text, _NUMBER).drop_null()
    date_patterns = [*_PACKED.values(), _SERIAL, "^(0|-1)$"] + [_PERIOD] * allows_periods
    is_date = pc.match_substring_regex(numbers, "|".join(date_patterns))
    epoch_values = numbers.filter(pc.invert(is_date))
    values_by_kind = {
        "dmy": dates.filter((first > 12) & (second <= 12)),
        "mdy": dates.filter((second > 12) & (first <= 12)),
        "either": dates.filter((first <= 12) & (second <= 12) & (first != second)),
        "short": _mask_non_matching(epoch_values, r"^-?\d{1,8}\b").drop_null(),
        "long": _mask_non_matching(epoch_values, r"^\d{9}").drop_null(),
    }
    return {kind: matches[0].as_py() for kind, matches in values_by_kind.items() if len(matches)}


def parse_times(
    values: pa.Array, day_first: bool, epoch_sizes: Collection[str], allows_periods: bool = False
) -> pa.Array:
    """Convert timestamps, dates, numbers or text in `values` to UTC timestamps; null if invalid.

    `epoch_sizes` has the number sizes, "short" or "long", that are epoch times and never dates.
    With `allows_periods`, a year or a month is its first day, and a step number counts seconds.
    """
    if pa.types.is_temporal(values.type):
        return values.cast(TIMESTAMP_TYPE, safe=False)
    text = _as_text(values)
    if allows_periods:
        text = _expand_periods(text, keeps_numbers="short" in epoch_sizes)
    for iso in (TIMESTAMP_TYPE, pa.timestamp("us")):
        if (timestamps := try_cast(text, iso)) is not None:
            return timestamps.cast(TIMESTAMP_TYPE)
    for size in _PACKED.keys() - epoch_sizes:
        digits = pc.utf8_rpad(_mask_non_matching(text, _PACKED[size]), 14, "0")
        spaced = pc.replace_substring_regex(digits, "(....)" + "(..)" * 5, r"\1-\2-\3 \4:\5:\6")
        text = pc.coalesce(spaced, text)
    # Short numbers in text are more likely to be years or mistakes than seconds since 1970.
    needs_long_epoch = pa.types.is_string(values.type) and not allows_periods
    epoch_pattern = r"^(\d{9,13}|\d{15,19})(\.\d+)?$" if needs_long_epoch else r"^-?\d+(\.\d+)?$"
    fast_parsed = pc.coalesce(
        _parse_spreadsheet_serials(
            _mask_non_matching(text, "^$" if "short" in epoch_sizes else _SERIAL)
        ),
        _parse_epoch_times(_mask_non_matching(text, epoch_pattern)),
        _parse_numeric_dates(text, day_first),
    )
    unparsed = pc.if_else(fast_parsed.is_null(), text, None).dictionary_encode()
    parsed = [_parse_datetime(value, day_first) for value in unparsed.dictionary.to_pylist()]
    return pc.coalesce(fast_parsed, pa.array(parsed, TIMESTAMP_TYPE).take(unparsed.indices))


def parse_time(value: object) -> datetime.datetime:
    """Convert one `value` as `parse_times` does. Raise ValueError if it is invalid or ambiguous."""
    text = pa.array([str(value)])
    evidence = collect_date_evidence(text)
    time: datetime.datetime | None = parse_times(text, "dmy" in evidence, ())[0].as_py()
    if time is None or "either" in evidence:
        raise ValueError("expected a time such as 2027-01-05 or 2027-01-05T02:00+01:00")
    return time.astimezone(datetime.timezone.utc)


def _as_text(values: pa.Array) -> pa.Array:
    """Return `values` as strings, without an exponent or a zero fraction."""
    if pa.types.is_floating(values.type):  # Arrow would print an exponent.
        fits = pc.less(pc.abs(values := values.cast(pa.float64())), 1e20)
        values = pc.if_else(fits, values, None).cast(pa.decimal128(26, 6), safe=False)
    return pc.replace_substring_regex(values.cast(pa.string()), r"^(-?\d+)\.0+$", r"\1")


def _mask_non_matching(text: pa.Array, pattern: str) -> pa.Array:
    """Return `text` with null for each string that does not match the regex `pattern`."""
    return pc.if_else(pc.match_substring_regex(text, pattern), text, None)


def _expand_periods(text: pa.Array, keeps_numbers: bool) -> pa.Array:
    """Rewrite each year or month as its first day. With `keeps_numbers`, only the form 2004-03."""
    periods = _mask_non_matching(text, _PERIOD)
    if keeps_numbers:
        periods = _mask_non_matching(periods, "[-/]")
    days = pc.replace_substring_regex(periods, _PERIOD, r"\1\2\4-\3\5-01")
    return pc.coalesce(pc.replace_substring(days, "--", "-01-"), text)


def _parse_numeric_dates(text: pa.Array, day_first: bool) -> pa.Array:
    """Parse dates such as 31.1.2024 or 1/31/2024 9:30 PM in `text`; null for other formats.

    They are rewritten in ISO order and parsed in bulk, because dateutil is slow.
    """
    import pandas as pd

    order = r"\3-\2-\1" if day_first else r"\3-\1-\2"
    text = pc.replace_substring_regex(text, _DAY_OR_MONTH_FIRST, order)
    is_pm = pc.match_substring_regex(text, r" (0?\d|1[0-2]):[\d:.]+ ?PM$").fill_null(False)
    text = pc.replace_substring_regex(text, r" (?:12|(0?\d|1[01]))(:[\d:.]+) ?[AP]M$", r" 0\1\2")
    text = pc.replace_substring_regex(text, r" 0(\d\d:)| ?(UTC|Z)$", r" \1")
    iso = _mask_non_matching(pc.utf8_rtrim_whitespace(text), _YEAR_FIRST).to_pandas()
    timestamps = pd.to_datetime(iso, format="ISO8601", errors="coerce").to_numpy("datetime64[us]")
    pm_offset = np.asarray(is_pm) * np.timedelta64(12, "h")
    return pa.array(timestamps + pm_offset, from_pandas=True).cast(TIMESTAMP_TYPE)


def _parse_spreadsheet_serials(text: pa.Array) -> pa.Array:
    """Parse `text` as spreadsheet serial dates, which count days since 1899-12-30."""
    days = pc.replace_substring(text, ",", ".").cast(pa.float64())
    seconds = pc.round(pc.multiply(pc.subtract(days, 25_569), 86_400))
    return seconds.cast(pa.int64()).cast(pa.timestamp("s")).cast(TIMESTAMP_TYPE)


def _parse_epoch_times(text: pa.Array) -> pa.Array:
    """Parse `text` as Unix times, in the unit that puts each between the years 1973 and 5138."""
    epoch_values = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    unit = np.searchsorted([1e11, 1e14, 1e17], np.abs(epoch_values), side="right")
    microseconds = np.round(epoch_values * np.array([1e6, 1e3, 1, 1e-3])[unit])
    unreadable = ~(np.abs(microseconds) < 1e17)
    return pa.array(
        np.where(unreadable, 0, microseconds).astype(np.int64), TIMESTAMP_TYPE, mask=unreadable
    )


def _parse_datetime(text: str, day_first: bool) -> datetime.datetime | None:
    """Parse one free-form date string; return None if it is invalid or incomplete."""
    # dateutil takes UTC+9 as POSIX does, for nine hours behind UTC. JavaScript adds a zone's name.
    text = re.sub(_OFFSET_AFTER_UTC, r"\1 \2", text.replace("−", "-"))
    text = re.sub(r"([+-]\d{4}) \([A-Za-z ]+\)$", r"\1", text)
    if len(text) > 64 or re.search(rf"{_NUMBER}|\b[A-Z]{{2,5}}(?<![AP]M)[+-]\d\d?(:\d\d)?$", text):
        return None
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(text)
    day_first = day_first and re.match(_DAY_OR_MONTH_FIRST, text) is not None
    with contextlib.suppress(ValueError, OverflowError):
        # A date that lacks its year, month or day parses differently under the two defaults.
        first_result, second_result = (
            dateutil.parser.parse(
                text, dayfirst=day_first, default=default, tzinfos=_resolve_timezone
            )
            for default in _PROBE_DEFAULTS
        )
        return first_result if first_result == second_result else None
    return None


def _resolve_timezone(name: str | None, offset: int | None) -> datetime.tzinfo:
    """Return the zone at `offset` seconds. Raise ValueError for an ambiguous `name` like IST."""
    if name and offset is None:
        raise ValueError(name)
    return datetime.timezone(datetime.timedelta(seconds=offset or 0))
