"""Reads a Postgres URL. No error repeats it, as a password could be anywhere in a bad one."""

import os
import re
from contextlib import suppress

import psycopg
from psycopg.conninfo import conninfo_to_dict

_BAD_URL = (
    "The Postgres URL has a bad host or port, or an option that libpq does not know. Write it as "
    "'postgresql://user:password@host:port/database', and percent-encode any '@', '/', '?' or "
    "'%' in the password."
)


def settings_of(url: str) -> dict[str, str]:
    """The URL's libpq settings, by name."""
    settings = None
    # libpq's own errors quote the URL, so ours is raised with none of them behind it.
    with suppress(psycopg.Error, UnicodeError):
        settings = {name: str(value) for name, value in conninfo_to_dict(url).items()}
    if settings is None or "\0" in url or _has_misread_password(url, settings):
        raise ValueError(_BAD_URL)
    return settings


def identity_of(settings: dict[str, str]) -> str:
    """Where the tables are. As in libpq, the environment gives what the URL leaves out."""

    def setting(name: str, variable: str) -> str:
        return settings.get(name) or os.environ.get(variable, "")

    host = setting("host", "PGHOST") or setting("hostaddr", "PGHOSTADDR")
    port = setting("port", "PGPORT") or "5432"
    database = setting("dbname", "PGDATABASE") or setting("user", "PGUSER")
    schemas = re.search(r"search_path=\S+", setting("options", "PGOPTIONS"))
    extras = [schemas[0]] if schemas else []
    if "service" in settings:
        extras.append(f"service={settings['service']}")
    return f"postgresql://{host}:{port}/{database}?{'&'.join(extras)}".removesuffix("?")


def _has_misread_password(url: str, settings: dict[str, str]) -> bool:
    """Whether part of a password may have been read as a setting that messages show."""
    ports = settings.get("port", "").split(",")
    if not all(port.isdecimal() and int(port) < 2**16 for port in ports if port):
        return True
    address, _, path = url.partition("://")[2].partition("/")
    database = path.partition("?")[0]
    # Without a path, libpq takes all that comes before an "@" in an option for the user's part.
    has_option_in_user_part = bool(re.search(r"\?.*password=.*@", address))
    return address.count("@") > 1 or "@" in database or has_option_in_user_part
