"""Tells API keys and passwords from ordinary environment variables. No I/O.

A value that is taken for a key is masked wherever it appears, so a common word must never be.
"""

import re
from collections.abc import Collection, Mapping
from itertools import islice

MARK = "[secret "
"""Starts a secret's placeholder in text. Its name and `]` follow."""

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_KEY_WORD = re.compile(
    r"\w*(KEYS?|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE)"
    r"|PASS|PWD|PAT|AUTH|AUTHORIZATION|CREDENTIALS?|HEADERS"
)
_ORDINARY_WORD = re.compile(r"\w*(MON|DON|TUR|HOC|JOC|WHIS|HOT|TURN|PUB|PUBLIC|SORT)KEYS?")
"""Words that end in `KEY` but name no secret."""
_ABOUT_A_KEY = re.compile(
    r"FILE|PATH|DIR|SOCK|URL|URI|ENDPOINT|HOST|NAME|USER|USERNAME|EMAIL|TYPE|MODE|METHOD|PROVIDER"
)
"""The last word of a name whose value only says where or what a key is."""
_KNOWN_FORMAT = re.compile(
    r"(sk-|gh[opsur]_|github_pat_|glpat-|hf_|xox[abp]-|xai-|gsk_|AIza)[\w-]{20,}", re.ASCII
)
_URL_WITH_LOGIN = re.compile(r"[a-z][a-z0-9+:]*://([^/:@]*:[^/@]+|[\w-]{20,})@.+", re.ASCII)
"""A URL with a password, or with a token in place of the user."""
_CONNECTION_STRING = re.compile(
    r"(?=[\w+:]+://|\w+( \w+)?=)(.*[;?& ])?(password|pwd|accountkey|sharedaccesskey)=[^;& $].*",
    re.IGNORECASE | re.DOTALL,
)
"""A URL or a list of settings with a password among them, as for JDBC, libpq or ODBC."""
_AUTHORIZATION = re.compile(r"(Bearer|Authorization: *\w+) +[\w.~+/=-]+", re.IGNORECASE)
"""A bearer token, or a whole HTTP `Authorization` header."""
_CREDENTIAL = re.compile(
    r"(?:\b(?:Bearer|Authorization[:=] *\w+)|^(?:Basic|Token)) +([\w.~+/=-]+)"
    r"|://([\w-]{20,})(?::|:x-oauth-basic)?@"
    r"|://[^/:\s]*:([^/\s]+)@"
    r"|\b(?:password|pwd|accountkey|sharedaccesskey)="
    r"(?:'([^']{1,256})'|\"([^\"]{1,256})\"|\{([^}]{1,256})\}|([^;&\s$][^;&\s]*))",
    re.IGNORECASE | re.ASCII,
)
"""The token of a header, the password or token of a URL, or a connection string's password."""
_GPG_FINGERPRINTS = re.compile(r"\w*GPG_?KEYS?=([0-9A-Fa-f]{40}\s*)+")
"""Such a variable is public, and many official images set one."""
_BASE64 = re.compile(r"(?=.*[a-z])(?=.*[A-Z])[A-Za-z0-9+/=]{40,}")

MIN_LENGTH = 12
MIN_MIXED_LENGTH = 8
"""The minimum for a value that has both letters and digits."""
MAX_CREDENTIALS = 16
"""How many tokens and passwords are looked for in one value."""


def is_key(name: str, value: str) -> bool:
    """Whether a variable holds a key, by its name and its value, or by a well-known format."""
    if is_key_name(name) and could_be_key(value):
        return not _GPG_FINGERPRINTS.fullmatch(f"{name}={value}")
    return _has_known_format(value.strip())


def _has_known_format(value: str) -> bool:
    """Whether the whole value is a credential. A URL may also be one of a list of URLs."""
    words = value.split()
    if all("://" in word for word in words) and any(map(_URL_WITH_LOGIN.fullmatch, words)):
        return True
    if len(value) >= MIN_LENGTH and _CONNECTION_STRING.fullmatch(value):
        return True
    return bool(_KNOWN_FORMAT.fullmatch(value) or _AUTHORIZATION.fullmatch(value))


def credentials_in(value: str) -> list[tuple[int, str]]:
    """The tokens and passwords inside a secret's value, each with its index there.

    One that could be an ordinary word is left out.
    """
    found = []
    for match in islice(_CREDENTIAL.finditer(value), MAX_CREDENTIALS):
        group = match.lastindex or 0
        if len(part := match[group]) >= MIN_LENGTH or could_be_key(part):
            found.append((match.start(group), part))
    return found


def placeholder(name: str) -> str:
    """What the log has in place of a key's value."""
    return f"{MARK}{name}]"


def withheld(env: Mapping[str, str]) -> list[str]:
    """The names of the variables that have a placeholder for a value."""
    return [name for name, value in env.items() if value == placeholder(name)]


def key_labels(env: Mapping[str, str]) -> dict[str, str]:
    """For each key in a command's recorded `env`: its label, NAME or NAME_2, and its variable."""
    found = (
        re.fullmatch(rf"{re.escape(MARK)}(({re.escape(name)})(_\d+)?)\]", value)
        for name, value in env.items()
        if value.startswith(MARK)
    )
    return {each[1]: each[2] for each in found if each}


def keys_of(env: Mapping[str, str], plain: Collection[str] = ()) -> dict[str, str]:
    """The variables that are keys or contain one, except those named in `plain`."""
    if not env:
        return {}
    skipped = {*plain, *withheld(env)}
    rest = {name: value for name, value in env.items() if name not in skipped}
    keys = {value for name, value in rest.items() if is_key(name, value)}
    keys |= {part for key in keys for _, part in credentials_in(key)}
    return {name: value for name, value in rest.items() if any(key in value for key in keys)}


def is_key_name(name: str) -> bool:
    """True of `OPENAI_API_KEY`, and not of `GIT_AUTHOR_NAME`, `MAX_TOKENS` or `TOKEN_FILE`."""
    words = [word.upper() for word in _WORD.findall(name)]
    if words[-2:] == ["TO", "PASS"]:  # SWE-bench's lists of tests
        return False
    has_key_word = any(_KEY_WORD.fullmatch(w) and not _ORDINARY_WORD.fullmatch(w) for w in words)
    return has_key_word and not _ABOUT_A_KEY.fullmatch(words[-1])


def could_be_key(value: str) -> bool:
    """False of a path, and of what is short enough to be an ordinary word or number."""
    if value.startswith(("/", "./", "../", "~/")) and not _BASE64.fullmatch(value):
        return False
    is_mixed = any(map(str.isalpha, value)) and any(map(str.isdigit, value))
    return len(value) >= (MIN_MIXED_LENGTH if is_mixed else MIN_LENGTH)
