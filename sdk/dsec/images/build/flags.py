"""The instructions that a build takes, and their flags."""

from e2b_dockerfile_utils import DockerfileInstruction as Instruction

from dsec_events.model.errors import InvalidRequest

FLAGS: dict[str, tuple[str, ...]] = {
    "FROM": ("platform",),
    "RUN": ("mount", "network"),
    "COPY": ("from", "chown", "chmod", "link", "parents", "exclude"),
    "ADD": ("chown", "chmod", "checksum", "link", "exclude", "keep-git-dir", "unpack"),
    "HEALTHCHECK": ("interval", "timeout", "start-period", "start-interval", "retries"),
    **dict.fromkeys(("ENV", "ARG", "WORKDIR", "USER", "SHELL", "CMD", "ENTRYPOINT"), ()),
    **dict.fromkeys(("VOLUME", "STOPSIGNAL", "ONBUILD", "LABEL", "EXPOSE", "MAINTAINER"), ()),
}

_SWITCHES = ("link", "parents", "keep-git-dir", "unpack")
_REPEATED = ("mount", "exclude")


def flags_of(instruction: Instruction) -> dict[str, str]:
    """Check the flags, and return those that may be given once. A switch is `true` or `false`."""
    known, flags = FLAGS[instruction.name], {}
    for flag in instruction.flags:
        name, has_value, value = flag.removeprefix("--").partition("=")
        if name not in known:
            others = f". It takes --{', --'.join(known)}" if known else ""
            raise InvalidRequest(f"{instruction.name} --{name} is not supported; remove it{others}")
        if name in _SWITCHES:
            value = value.lower() if has_value else "true"
            if value not in ("true", "false"):
                raise InvalidRequest(f"--{name} takes no value, or true or false")
        if not value or name in flags:
            raise InvalidRequest(f"give --{name} once, as --{name}=VALUE")
        if name not in _REPEATED:
            flags[name] = value
    return flags


def values_of(instruction: Instruction, name: str) -> list[str]:
    """Return each value of a flag that may be repeated."""
    prefix = f"--{name}="
    return [flag.removeprefix(prefix) for flag in instruction.flags if flag.startswith(prefix)]
