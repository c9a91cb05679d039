"""Take the names of home folders, users and the host out of what may be shared."""

import contextlib
import os
import pwd
import re
import socket
from typing import Any

# A shorter name, such as `al` or `gpu`, would also match inside ordinary words.
_DISTINCT_LENGTH = 5
_ANY_HOME = re.compile(r"""(/home|/Users)/[^/\s:;'"]+""")


def without_homes(value: Any) -> Any:
    """Write our home folder as `~`, and leave the name out of any other, in a string or in JSON's containers."""
    homes = {os.environ.get("HOME", ""), *(entry.pw_dir for entry in _own_entry())}
    names = sorted(filter(None, (home.rstrip("/") for home in homes)), key=len, reverse=True)
    own = [re.compile(rf"(?<![\w/]){re.escape(name)}(?![\w.-])") for name in names]

    def cleaned(part: Any) -> Any:
        if isinstance(part, dict):
            return {cleaned(key): cleaned(item) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return list(map(cleaned, part))
        if not isinstance(part, str) or "/" not in part:
            return part
        for home in own:
            part = home.sub("~", part)
        return _ANY_HOME.sub(r"\1/<user>", part)

    return cleaned(value)


def anonymized(text: str) -> str:
    """Replace the names of users, of their home folders and of the host with labels."""
    users = {os.environ.get(name, "") for name in ("USER", "LOGNAME", "SUDO_USER")}
    users |= {entry.pw_name for entry in _own_entry()}
    host = socket.gethostname()
    labels = dict.fromkeys([host, host.partition(".")[0]], "<host>") | dict.fromkeys(users, "<user>")
    names = sorted(filter(None, labels), key=len, reverse=True)
    # One pass, so that a user who is called `host` does not change a label. A host's domain goes with it.
    patterns = [
        f"({_pattern(name)})" + (r"(?:\.[\w-]+)*" if labels[name] == "<host>" else "") for name in names
    ]
    labels["<user>"] = "<user>"
    pattern = "|".join(["(<user>)", *patterns])
    return re.sub(pattern, lambda found: labels[found[found.lastindex or 0]], without_homes(text))


def _own_entry() -> list[pwd.struct_passwd]:
    with contextlib.suppress(KeyError):  # A container's user may have no entry.
        return [pwd.getpwuid(os.getuid())]
    return []


def _pattern(name: str) -> str:
    escaped = re.escape(name)
    return escaped if len(name) >= _DISTINCT_LENGTH else f"(?<![A-Za-z]){escaped}(?![A-Za-z])"
