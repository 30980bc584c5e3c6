"""How each language is compiled and run. The commands have SandboxFusion's flags."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Language:
    """Shell commands, which run in the folder that has the request's files."""

    tool: str
    """The program that an image needs for this language."""
    source: str
    """The name of the file that holds the code."""
    run: str
    compile: str | None = None
    artifact: str = "test"
    """The one file that `compile` passes on to `run`, which has another container."""


def _interpreted(tool: str, suffix: str) -> Language:
    source = f"dsec_code{suffix}"  # not `main`, which the request's own files may use
    return Language(tool, source, f"exec {tool} {source}")


_OPENSSL = "$([ -e /usr/include/openssl/ssl.h ] && echo -lcrypto -lssl)"
_JARS = "-cp '.:*'"

LANGUAGES = {
    "python": _interpreted("python3", ".py"),
    "pytest": _interpreted("pytest", ".py"),
    "bash": _interpreted("bash", ".sh"),
    "nodejs": _interpreted("node", ".js"),
    "perl": _interpreted("perl", ".pl"),
    "ruby": _interpreted("ruby", ".rb"),
    "lua": _interpreted("lua", ".lua"),
    "cpp": Language(
        "g++",
        "dsec_code.cpp",
        compile=f"exec g++ -std=c++17 dsec_code.cpp -o test {_OPENSSL} -lpthread",
        run="exec ./test",
    ),
    "go": Language(
        "go", "dsec_code.go", compile="exec go build -o test dsec_code.go", run="exec ./test"
    ),
    "rust": Language(
        "rustc", "dsec_code.rs", compile="exec rustc dsec_code.rs -o test", run="exec ./test"
    ),
    "java": Language(
        "javac",
        "Main.java",
        compile=f"javac {_JARS} -d .classes Main.java && mkdir -p .classes"
        " && tar cf classes.tar -C .classes .",
        artifact="classes.tar",
        run=f"tar xf classes.tar && exec java {_JARS} -ea Main",
    ),
}
