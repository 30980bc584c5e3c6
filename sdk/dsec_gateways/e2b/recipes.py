"""Turns a template's steps into a Dockerfile, so that dsec's builder and its cache do the work."""

import json
import posixpath
import re
from importlib.resources import files
from itertools import takewhile
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from dsec_gateways.e2b.errors import Code, Failure, unsupported
from dsec_gateways.e2b.messages import Message
from dsec_gateways.e2b.templates import Settings

BUILD_ARGS = {"DSEC_LF": "\n", "DSEC_CR": "\r"}
"""A Dockerfile's line can hold these characters only as variables."""
FILES_HASH = "[0-9a-f]{1,128}"

_IMAGE = r"[A-Za-z0-9][\w./:@-]*"
_USER = r"\w[\w.-]{0,63}(:\w[\w.-]{0,63})?"
_LOGIN_SHELL = (
    'export USER="$(id -un 2>/dev/null)"; export LOGNAME="$USER"; '
    'if [ -x /bin/bash ]; then exec /bin/bash -l -c "$0"; else exec /bin/sh -l -c "$0"; fi'
)
_WAIT_FOR_PORT = re.compile(
    r'\[ -n "\$\(ss -Htuln sport = :(\d{1,5})\)" \]|ss -tuln \| grep :(\d{1,5})', re.ASCII
)
_WAIT_FOR_TIMEOUT = re.compile(r"sleep [0-9.]+")
_FINISH = (
    "mkdir -p /code /usr/local && chmod 777 /code && find /usr/local -type d -exec chmod 777 {} + "
    "&& find /home/user ! -user user -exec chown -h $(id -u user):$(id -g user) {} +"
)


class Step(Message, frozen=True):
    type: str
    args: tuple[str, ...] = ()
    files_hash: Annotated[str, Meta(pattern=rf"^{FILES_HASH}\Z")] | None = None
    force: bool | None = None


class Registry(Message, frozen=True):
    type: str
    username: str = ""
    password: str = ""
    service_account_json: str = ""

    def login(self) -> tuple[str, str]:
        if self.type not in ("registry", "gcp"):
            raise unsupported("this kind of registry; `dsec image import` the image first")
        is_google = self.type == "gcp"
        return (
            ("_json_key", self.service_account_json)
            if is_google
            else (self.username, self.password)
        )


class Recipe(Message, frozen=True):
    from_image: str | None = None
    from_template: str | None = None
    from_image_registry: Registry | None = None
    force: bool = False
    steps: Annotated[tuple[Step, ...], Meta(max_length=1000)] = ()
    start_cmd: str | None = None
    ready_cmd: str | None = None


class Dockerfile:
    """A recipe's Dockerfile. Its context has each COPY's files as `HASH.tar`."""

    def __init__(
        self, recipe: Recipe, image: str, settings: Settings, *, is_prepared: bool
    ) -> None:
        """`settings` are those to start from. An image that `is_prepared` is a template."""
        self.settings = settings
        """Those of the finished template."""
        self.hashes = sorted({step.files_hash for step in recipe.steps if step.files_hash})
        self._lines: list[tuple[str, str]] = []
        self._step = "base"
        self._users = {"root", "user"} if is_prepared else {"root"}
        for each in self.hashes:
            self._add(f"FROM scratch AS files-{each}", f"ADD {each}.tar /files/")
        self._add(f"FROM {_checked(image, _IMAGE, 'image')}")
        if not is_prepared:
            self._user("user")
            self._run_as_root(_script("prepare.sh"), _script("sudo.sh"))
        for number, step in enumerate(recipe.steps, start=1):
            self._step = str(number)
            self._apply(step)
        self._step = "finalize"
        self._finish(recipe)

    @property
    def text(self) -> str:
        return "".join(f"{line}\n" for line, _ in self._lines)

    def step_at(self, line: int) -> str:
        """The step that a line is for, as E2B names it: `base`, a number from 1, or `finalize`."""
        return self._lines[line - 1][1]

    def _apply(self, step: Step) -> None:
        if step.force:
            self._add(f"ARG DSEC_BUILD={self.settings.build}")  # a part of later steps' cache keys
        match step.type.upper(), step.args:
            case "RUN", (command, *user):
                self._run(command, user[0] if user else "")
            case "ENV" | "ARG", pairs if pairs and len(pairs) % 2 == 0:
                self._env(dict(zip(pairs[::2], pairs[1::2], strict=True)))
            case "USER", (user, *_):
                self._user(user)
            case "WORKDIR", (path, *_):
                workdir = posixpath.join(self.settings.workdir or "/", path)
                self.settings = replace(self.settings, workdir=posixpath.normpath(workdir))
                self._add(f"USER {self.settings.user}", f"WORKDIR {self._quoted(workdir)}")
            case "COPY" | "ADD", (source, target, *rest) if step.files_hash:
                self._copy(step.files_hash, source, target, *[*rest, "", ""][:2])
            case _:
                raise Failure(Code.INVALID, f"step {self._step} is no valid {step.type[:40]} step")

    def _run(self, command: str, user: str) -> None:
        self._add(f"USER {_checked(user or self.settings.user, _USER, 'user')}")
        self._add(f"RUN {self._shell(command)}")

    def _run_as_root(self, script: str, *arguments: str) -> None:
        self._add("USER root", f"RUN {json.dumps(['/bin/sh', '-ec', script, 'sh', *arguments])}")

    def _shell(self, command: str) -> str:
        folder = "" if self.settings.workdir else "cd; "
        return json.dumps(["/bin/sh", "-c", folder + _LOGIN_SHELL, command])

    def _env(self, variables: dict[str, str]) -> None:
        """As in E2B, `$NAME` in a value is expanded."""
        words = []
        for name, value in variables.items():
            value = re.sub(r"\$HOME\b|\$\{HOME\}", "${HOME:-/root}", value)
            words.append(_checked(name, r"[\w.-]+", "variable") + "=" + self._quoted(value, '\\"'))
        self._add(f"ENV {' '.join(words)}")

    def _user(self, user: str) -> None:
        """As in E2B, a missing user is created."""
        self.settings = replace(self.settings, user=_checked(user, _USER, "user"))
        if (name := user.partition(":")[0]) not in self._users and not name.isdecimal():
            self._users.add(name)
            self._run_as_root(_script("add_user.sh"), name)

    def _copy(self, files_hash: str, source: str, target: str, owner: str, mode: str) -> None:
        """The archive has just the files that `source` matches, by their paths in the context."""
        folders = takewhile(lambda part: not {*part} & {*"*?[{"}, source.split("/"))
        source = "/".join(["/files", *folders])
        user = self.settings.user.partition(":")[0]
        home = "/root" if user in ("root", "0") else f"/home/{user}"
        target = posixpath.join(self.settings.workdir or home, target)
        owner = _checked(owner or self.settings.user, _USER, "user")
        flags = f"--from=files-{files_hash} --chown={owner}"
        if mode:
            flags += f" --chmod={_checked(mode, '[0-7]{1,5}', 'mode')}"
        self._add(f"COPY {flags} {json.dumps([self._quoted(source), self._quoted(target)])}")

    def _finish(self, recipe: Recipe) -> None:
        self._run_as_root(_FINISH)
        if recipe.ready_cmd and not recipe.start_cmd:
            self._run(f"until {_ready(recipe.ready_cmd)}\ndo sleep 1; done", "")
        self._add(f"USER {self.settings.user}")
        if recipe.start_cmd:
            self.settings = replace(self.settings, starts=True)
            self._add("ENTRYPOINT []", f"CMD {self._shell(recipe.start_cmd)}")
            if recipe.ready_cmd and not _WAIT_FOR_TIMEOUT.fullmatch(recipe.ready_cmd):
                self._add(f"HEALTHCHECK CMD {self._shell(_ready(recipe.ready_cmd))}")
            else:
                self._add("HEALTHCHECK NONE")

    def _quoted(self, text: str, escaped: str = '\\"$') -> str:
        if "\0" in text:
            raise Failure(Code.INVALID, f"step {self._step} has a NUL in an argument")
        text = "".join(f"\\{each}" if each in escaped else each for each in text)
        for name, character in BUILD_ARGS.items():
            if character in text:
                self._add(f"ARG {name}")
                text = text.replace(character, f"${{{name}}}")
        return f'"{text}"'

    def _add(self, *lines: str) -> None:
        self._lines += [(line, self._step) for line in lines]


def _ready(command: str) -> str:
    """The SDKs' `wait_for_port` runs `ss`, which E2B installs. Here an image may lack it."""
    if found := _WAIT_FOR_PORT.fullmatch(command):
        row = f":{int(found[1] or found[2]):04X} [0:]+ 0[A7] "
        return f"cat /proc/net/tcp /proc/net/tcp6 /proc/net/udp 2>/dev/null | grep -Eq '{row}'"
    return command


def _script(name: str) -> str:
    return (files("dsec_gateways.e2b") / "scripts" / name).read_text()


def _checked(text: str, pattern: str, what: str) -> str:
    if not re.fullmatch(pattern, text, re.ASCII):
        raise Failure(Code.INVALID, f"{text[:80]!r} is not a valid {what}")
    return text
