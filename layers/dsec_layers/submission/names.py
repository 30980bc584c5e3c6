"""Well-known files that can change a test's result without being the code under test."""

import re
import sys
from fnmatch import translate


def _globs(text: str) -> re.Pattern[bytes]:
    return re.compile("|".join(map(translate, text.split())).encode())


SYSTEM = _globs(
    """
    /bin /sbin /lib /lib32 /lib64 /libx32 /libexec /usr /boot /nix /snap /var/lib/dpkg
    /etc/ld.so* /etc/ld-musl* /etc/alternatives /etc/profile* /etc/bash* /etc/zsh /etc/environment
    /etc/passwd /etc/group /etc/shadow /etc/nsswitch.conf /etc/pam.d /etc/sudoers* /etc/gitconfig
    /etc/python* /etc/pip.conf /etc/perl /etc/java* /etc/maven /etc/npmrc /etc/ssl/openssl.cnf
    """
)
"""Whole paths: the system's programs, libraries and start-up files."""
PROGRAMS_IN_USR = _globs(
    """
    /usr/bin /usr/sbin /usr/lib* /usr/local/bin /usr/local/sbin /usr/local/lib*
    /usr/share/java /usr/share/nodejs /usr/share/perl* /usr/local/share/perl*
    """
)
"""What counts as the system in a sidecar's /usr. Many servers keep their data elsewhere in it."""
WORKSPACE_PARENTS = (b"home", b"opt", b"srv", b"var", b"mnt", b"usr")
"""Top-level folders that may contain a workspace but are not one themselves."""

RUNNER_CONFIG = _globs(
    """
    conftest.py pytest.ini .pytest.ini pytest.toml .pytest.toml pyproject.toml setup.cfg tox.ini
    tox.toml noxfile.py .coveragerc unittest.cfg nose2.cfg
    package.json .npmrc .yarnrc* jest.config.* jest.setup.* vitest.config.* vitest.workspace.*
    .mocharc* mocha.opts ava.config.* karma.conf.* .taprc babel.config.* .babelrc* .nycrc*
    go.work .cargo rust-toolchain* .mvn .gradle junit-platform.properties
    .rspec phpunit.xml* .proverc
    """
)

HOOKS = _globs(
    """
    sitecustomize* usercustomize* *.egg-link *.dist-info *.egg-info pyvenv.cfg .python-version
    .bashrc .bash_profile .bash_login .profile .zshenv .zshrc .gitconfig
    """
)
"""Files that an interpreter or shell loads automatically. A `.pth` counts only in `PACKAGES`."""

PACKAGES = _globs("site-packages dist-packages node_modules .tox .nox")
"""Folders of installed packages, the test runner among them."""

_CACHE_FOLDERS = "__pycache__ .pytest_cache .mypy_cache .ruff_cache .hypothesis go-build"
CACHE_FOLDERS = _globs(_CACHE_FOLDERS)
CACHES = _globs(f"{_CACHE_FOLDERS} *.pyc")
"""Caches, which can be loaded in place of the source that they were made from."""
COMPILED_TESTS = _globs("test_*.pyc *_test.*.pyc tests.*.pyc conftest.*.pyc *customize.*.pyc")
"""The caches of files that no agent may change."""

DATABASE_MARKS = (b"PG_VERSION", b"ibdata1", b"WiredTiger")
"""Each marks the folder of a database, whose start recovers its files: PostgreSQL's, and so on."""
SERVER_RECORDS = _globs(
    """
    /run /var/run /var/log /var/lock /var/cache */log */logs */nohup.out *.log *.log.[0-9]*
    *.pid */pid *.lock */lock *.tmp *-wal *-shm *-journal */temp-*.rdb *.aof */appendonlydir
    """
)
"""Whole paths: what a server writes for itself as it runs."""

GIT_HOOKS = _globs("hooks config info *.lock")
"""In `.git`: what can make git run a program, or refuse to work."""

MAKEFILES = (b"Makefile", b"makefile", b"GNUmakefile")
BUILD_FILES = (
    *MAKEFILES,
    *(b"CMakeLists.txt", b"build.ninja", b"meson.build", b"Cargo.toml", b"pom.xml", b"Rakefile"),
)
"""Files of build tools that skip a target if it is newer than its sources."""

TEST_FILES = _globs(
    """
    test_*.py *_test.py tests.py *_test.go *.test.[jt]s *.test.[cm][jt]s *.test.[jt]sx
    *.spec.[jt]s *.spec.[cm][jt]s *.spec.[jt]sx *_spec.rb *_test.rb *.t *.bats
    """
)
TEST_FOLDERS = (b"tests", b"__tests__", b"testdata", b"__snapshots__")
MAYBE_TEST_FOLDERS = (b"test", b"testing", b"spec", b"t")
"""These are also the names of ordinary packages, such as `django.test` and `numpy.testing`."""

PYTEST_MODULES = _globs("pytest pytest_* _pytest pluggy iniconfig py")
STANDARD_MODULES = frozenset(map(str.encode, sys.stdlib_module_names))
MODULE_FILE = re.compile(rb"(\w+)\.(?:py|(?:[\w-]+\.)?so)")

SOURCE_FILES = _globs("*.py *.go *.[jt]s *.[cm][jt]s *.rb *.rs *.pm *.java *.sh")
SUSPICIOUS = re.compile(
    rb"_pytest\b|PYTEST_[A-Z_]+|junit_?xml|--- PASS|<testcase\b"
    rb"|\b(?:"  # once for all: `re` is three times as quick if each choice begins with a letter
    rb"SkipTest\b|pytest\.(?:exit|skip|xfail|importorskip)\b|from pytest\b"
    rb"|os\._exit\b|atexit\b|os\.Exit\(0\)|process\.exit\(0?\)"
    rb"|unittest\.(?:TestCase|TestResult)\.\w+ *=|sys\._getframe\b|inspect\.stack\b)"
)
"""Code under test seldom needs these, and a forged result usually does."""
TAMPERING = re.compile(
    rb"\b_pytest\b|PYTEST_ADDOPTS|--junit-?xml|\bunittest\.(?:TestCase|TestResult)\.\w+ *=[^=]"
)
"""Only code that is about testing has an honest use for these."""
ABOUT_TESTING = re.compile(rb"pytest|unittest")
DEFINES_TESTS = re.compile(rb"pytest|unittest|def test|class Test|TestCase|import \*")
