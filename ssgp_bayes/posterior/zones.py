"""Names of time zones that pandas can parse."""

import datetime
import re
import zoneinfo
from functools import cache

_PARSEABLE_NAME = r"UTC([+-]\d\d:\d\d)?|tzlocal\(\)|dateutil/[\w/+-]+"

_get_zone_keys = cache(zoneinfo.available_timezones)


def get_zone_name(zone: datetime.tzinfo) -> str:
    """Return a name from which pandas rebuilds ``zone``, or an equivalent fixed offset."""
    if isinstance(zone, zoneinfo.ZoneInfo) or (offset := zone.utcoffset(None)) is None:
        return parse_zone_text(str(zone))
    return str(datetime.timezone(offset))


def parse_zone_text(text: str) -> str:
    """Return the name of the zone that prints as ``text``, which is what version 0.1.0 stored.

    The result is ``"UTC"`` if the text identifies no zone, as ``"PDT"`` does not. Dates are stored
    as instants, so only their display then changes.
    """
    if re.fullmatch(_PARSEABLE_NAME, text) or text in _get_zone_keys():
        return text
    if match := re.fullmatch(r"tzoffset\(.*, (-?\d+)\)", text):
        return str(datetime.timezone(datetime.timedelta(seconds=int(match[1]))))
    if text == "tzfile('/etc/localtime')":
        return "tzlocal()"
    if match := re.fullmatch(r"tzfile\('(.*)'\)", text):
        key = re.sub(r".*/zoneinfo/", "", match[1])
        return f"dateutil/{key}" if key in _get_zone_keys() else "UTC"
    return "UTC"
