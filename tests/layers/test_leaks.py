import itertools
import os
import shutil
import stat
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsec_events.model.errors import InvalidRequest
from dsec_layers import git_index, leaks
from dsec_layers.leaks import confined, files
from dsec_layers.location import open_store
from dsec_layers.stack import REDIRECT
from tests.layers.archives import contents, entry, folder, layer_from_folder, pack, tar_of
from tests.layers.repositories import at_a, commit, fix_and_reset, git


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def repo(root):
    return at_a(root / "repo")


def findings(store, root):
    return leaks.check(store, [layer_from_folder(store, root)]).leaks


@pytest.fixture
def scrubbed(store, root, mount, tmp_path):
    """Scrubs an image, and replaces `root` with what the kernel's overlay then shows."""
    numbers = itertools.count()

    def scrubbed(layers=None, remaining=0):
        layers = layers or [layer_from_folder(store, root)]
        report = leaks.scrub(store, layers)
        assert len(report.leaks) == remaining
        layers = [*layers, report.layer]
        assert len(leaks.check(store, layers).leaks) <= remaining
        points = [tmp_path / f"lower-{next(numbers)}" for _ in layers]
        mounts = [
            ("--mkdir", "-t", "erofs", "-o", "ro", store.path(layer), point)
            for layer, point in zip(layers, points, strict=True)
        ]
        options = "ro,redirect_dir=follow,lowerdir=" + ":".join(map(str, reversed(points)))
        merged = mount("-t", "overlay", "-o", options, "overlay", before=mounts)
        shutil.rmtree(root)
        subprocess.run(["cp", "-a", merged, root], check=True)

    return scrubbed


def git_outputs(repo):
    commands = (
        "log --format=%H",
        "status --porcelain",
        "describe --always",
        "branch --show-current",
    )
    return [git(repo, *command.split()) for command in commands]


def assert_gone(repo, fix):
    assert git(repo, "cat-file", "-e", fix, check=False) is None
    assert git(repo, "fsck", "--full", "--no-progress") == ""
    for path in repo.rglob("*"):
        data = path.read_bytes() if path.is_file() else b""
        assert not any(trace in data for trace in (fix.encode(), bytes.fromhex(fix), b"the fix"))


def test_history_tags_and_staged_work_are_no_leak(store, root, repo):
    git(repo, "branch", "older", "HEAD~")
    git(repo, "tag", "-am", "nested", "outer", "v1")
    git(repo, "tag", "-d", "v1")
    git(repo, "gc", "-q")
    (repo / "new").write_text("staged")
    git(repo, "add", "new")
    git(repo, "update-index", "--split-index")
    (root / "empty").mkdir()
    git(root / "empty", "init", "-q")
    layers = [layer_from_folder(store, root)]
    assert leaks.check(store, layers) == leaks.scrub(store, layers) == leaks.Report()


@pytest.mark.parametrize("form", ["sha1", "sha256"])
def test_a_reset_leaks_and_a_scrub_leaves_all_else(store, root, scrubbed, form):
    repo = at_a(root / "repo", f"--object-format={form}")
    fix = fix_and_reset(repo)
    assert findings(store, root) == (
        "/repo/.git has, beyond HEAD's history: 3 objects (1 commit); 4 reflog lines; ORIG_HEAD.",
    )
    (repo / "new").write_text("staged")
    git(repo, "add", "new")
    before = git_outputs(repo)
    scrubbed()
    assert_gone(repo, fix)
    assert (git_outputs(repo), git(repo, "show", ":new")) == (before, "staged")


def test_every_kind_of_ref_is_found_and_goes(store, root, repo, scrubbed):
    fix = fix_and_reset(repo)
    for ref in ("heads/fix", "remotes/origin/main", "tags/v2", f"replace/{'1' * 40}"):
        git(repo, "update-ref", f"refs/{ref}", fix)
    git(repo, "tag", "-am", "three", "v3", fix)
    git(repo, "notes", "add", "-m", "the fix")
    (repo / "code").write_text("the fix")
    git(repo, "stash", "-q")
    git(repo, "fetch", "-q", ".", "fix")
    git(repo, "gc", "-q")
    git(repo, "multi-pack-index", "write")
    git(repo, "--no-replace-objects", "commit-graph", "write")
    assert (repo / ".git/objects/info/commit-graph").exists()
    (finding,) = findings(store, root)
    assert "7 refs (refs/heads/fix, refs/notes/commits, refs/remotes/origin/main, ...)" in finding
    assert "FETCH_HEAD, info/refs, objects/info/commit-graph" in finding
    scrubbed()
    assert_gone(repo, fix)
    assert git(repo, "for-each-ref", "--format=%(refname)") == "refs/heads/main\nrefs/tags/v1"


def test_a_commit_graph_that_outlives_the_fix_is_a_leak(store, root, repo, scrubbed):
    fix = commit(repo, "the fix")
    git(repo, "commit-graph", "write", "--reachable")
    git(repo, "reset", "-q", "--hard", "HEAD~")
    (repo / ".git/ORIG_HEAD").unlink()
    shutil.rmtree(repo / ".git/logs")
    git(repo, "prune")
    assert findings(store, root)[0].endswith("history: objects/info/commit-graph.")
    scrubbed()
    assert_gone(repo, fix)


def test_a_pack_that_git_passes_over_is_a_leak(store, root, repo, scrubbed):
    (repo / ".git/objects/pack/tmp_pack_1").write_text("the fix")
    assert "1 stray file" in findings(store, root)[0]
    scrubbed()
    assert not (repo / ".git/objects/pack/tmp_pack_1").exists()


def test_owners_and_modes_stay(root, repo, scrubbed):
    fix_and_reset(repo)
    subprocess.run(["chown", "-R", "1000:2000", repo], check=True)
    subprocess.run(["chmod", "-R", "o=,g=u", repo], check=True)
    scrubbed()
    for path in (repo, *repo.rglob("*")):
        status = path.stat()
        assert (status.st_uid, status.st_gid, status.st_mode & 0o047) == (1000, 2000, 0o040)
        assert not path.is_dir() or stat.S_IMODE(status.st_mode) == 0o770


@pytest.mark.parametrize("option", ["--bare", "--depth=2", "--filter=blob:none", "--shared"])
def test_each_kind_of_clone(store, root, scrubbed, tmp_path, option):
    origin, clone = at_a(root / "origin"), root / "clone"
    git(origin, "config", "uploadpack.allowFilter", "true")
    fix = commit(origin, "the fix")
    git(root, "clone", "-q", option, origin if option == "--shared" else f"file://{origin}", clone)
    git(clone, "update-ref", "HEAD", "HEAD~")
    if option == "--bare":
        (clone / "README").write_text("mine")
    else:
        git(clone, "reset", "-q", "--hard")
    log = git(clone, "log", "--format=%H")
    if option == "--shared":
        (clone / ".git/objects/info/alternates").write_text("/origin/.git/objects\n")
    (finding,) = findings(store, root)
    assert ("alternates (/origin/.git/objects)" in finding) == (option == "--shared")
    scrubbed(remaining=option == "--shared")
    shutil.rmtree(origin)
    assert_gone(clone, fix)
    assert git(clone, "log", "--format=%H") == log
    assert (clone / "README").exists() == (option == "--bare")


def test_a_submodule_and_a_folder_apart_from_its_checkout(store, root, scrubbed, tmp_path):
    root.mkdir()
    repo = at_a(root / "repo", f"--separate-git-dir={root}/elsewhere")
    git(repo, "submodule", "add", "-q", at_a(tmp_path / "library"), "lib")
    git(repo, "commit", "-qm", "add")
    fixes = fix_and_reset(repo), fix_and_reset(repo / "lib")
    assert [each.split()[0] for each in findings(store, root)] == [
        "/elsewhere",
        "/elsewhere/modules/lib",
    ]
    before = git_outputs(repo), git_outputs(repo / "lib")
    scrubbed()
    assert_gone(repo, fixes[0])
    assert_gone(repo / "lib", fixes[1])
    assert (git_outputs(repo), git_outputs(repo / "lib")) == before


def test_a_worktree_keeps_its_head_unless_it_is_gone(store, root, repo, scrubbed):
    fix = fix_and_reset(repo)
    git(repo, "worktree", "add", "-q", "--detach", root / "gone", fix)
    shutil.rmtree(root / "gone")
    git(repo, "worktree", "add", "-q", root / "live")
    commit(root / "live", "other work")
    (repo / ".git/worktrees/live/gitdir").write_text("/live/.git\n")
    leak, shared = findings(store, root)
    assert "worktrees/gone/HEAD" in leak
    assert "2 different commits" in shared
    before = git_outputs(root / "live")
    scrubbed(remaining=1)
    assert_gone(repo, fix)
    assert git_outputs(root / "live") == before


def test_layers_are_checked_as_they_stack(store, root, repo, scrubbed, tmp_path):
    fix = fix_and_reset(repo)
    lower, upper = layer_from_folder(store, root), tmp_path / "upper"
    upper.mkdir()
    os.mknod(upper / "repo", stat.S_IFCHR, 0)
    assert leaks.check(store, [lower, layer_from_folder(store, upper)]).leaks == ()
    (upper / "moved").mkdir()
    os.setxattr(upper / "moved", REDIRECT, b"/repo")
    layers = [lower, layer_from_folder(store, upper)]
    assert leaks.check(store, layers).leaks[0].startswith("/moved/.git has")
    scrubbed(layers)
    assert_gone(root / "moved", fix)


def test_a_repository_is_found_when_the_git_index_overflows(store, root, repo, monkeypatch):
    monkeypatch.setattr(git_index, "MAX_PATHS", 1)
    fix_and_reset(repo)
    assert len(findings(store, root)) == 1


def test_nothing_of_a_repository_is_run_or_followed_onto_the_host(store, root, repo, tmp_path):
    outside = at_a(tmp_path / "outside")
    fix_and_reset(outside)
    git(repo, "config", "core.fsmonitor", f"touch {tmp_path}/ran")
    git(repo, "status")
    (tmp_path / "ran").unlink()
    (repo / ".git/objects/info/alternates").write_text(f"{outside}/.git/objects\n")
    (repo / ".git/ORIG_HEAD").symlink_to(outside / ".git/ORIG_HEAD")
    (repo / ".git/refs/heads/loop").symlink_to(".")
    layers = [layer_from_folder(store, root)]
    (repo / ".git/refs/heads/loop").unlink()
    (finding,) = findings(store, root)
    assert "history: alternates outside the image" in finding
    assert leaks.scrub(store, layers).layer
    assert not (tmp_path / "ran").exists()


def test_git_runs_as_nobody_with_limits(store, root, repo, monkeypatch, tmp_path):
    """A shell stands in for git, and complains of what it finds."""
    report = 'echo "$(id -u) $$ $(ulimit -v) $(grep -c : /proc/net/dev) $(touch x 2>&- || echo no)"'
    monkeypatch.setattr(confined, "require", lambda _: "sh")
    run = confined.Git._run
    monkeypatch.setattr(confined.Git, "_run", lambda self, *_: run(self, "-c", f"{report} >&2"))
    assert findings(store, root)[0].endswith("git says: 65534 1 2097152 1 no.")


def damage_pack(repo):
    git(repo, "repack", "-q")
    next(repo.glob(".git/objects/pack/*.idx")).write_bytes(b"nonsense")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda repo: (repo / ".git/HEAD").unlink(), "HEAD is missing"),
        (lambda repo: (repo / ".git/HEAD").write_text("1" * 40), "git says"),
        (lambda repo: (repo / ".git/refs/heads/main").write_text(""), "malformed"),
        (lambda repo: (repo / ".git/index").write_text("nonsense"), "git says"),
        (lambda repo: (repo / ".git/reftable").mkdir(), "reftable"),
        (damage_pack, "git says"),
    ],
)
def test_what_cannot_be_checked_is_never_clean(store, root, repo, damage, cause):
    damage(repo)
    layers = [layer_from_folder(store, root)]
    (finding,) = leaks.check(store, layers).leaks
    assert finding.startswith("/repo/.git could not be checked")
    with pytest.raises(InvalidRequest, match=f"cannot scrub /repo/.git: .*{cause}"):
        leaks.scrub(store, layers)
    assert contents(store, "scratch") == []


@pytest.mark.parametrize(
    ("module", "limit"),
    [
        *((files, f"MAX_{x}") for x in ("SECONDS", "TEXT_BYTES", "COPIED_BYTES", "ENTRIES")),
        (leaks, "MAX_REPOSITORIES"),
        (confined, "MAX_MEMORY_BYTES"),
    ],
)
def test_what_is_over_a_limit_is_never_clean(store, root, repo, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 0)
    assert "could not be checked" in findings(store, root)[0]


PIECES = [b"ref: ", b"refs/heads/main", b"1" * 40, b"2" * 64, b" ", b"\n", b"\0", b"../", b"\xff"]
NAMES = ["HEAD", "packed-refs", "shallow", "refs/tags/x", "logs/HEAD", "objects/info/alternates"]
NAMES += ["objects/info/commit-graph"]


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.sampled_from(NAMES), st.lists(st.sampled_from(PIECES)).map(b"".join)))
def test_any_text_gives_a_report_of_plain_lines(store, texts):
    texts = {"HEAD": b"ref: refs/heads/main\n"} | texts
    entries = [entry(f".git/{name}", text) for name, text in texts.items()]
    report = leaks.check(store, [pack(store, tar_of(folder(".git/objects"), *entries))])
    assert all(leak.isprintable() and len(leak) < 1000 for leak in report.leaks)


@pytest.mark.slow
def test_a_base_on_s3_is_not_fetched(s3, root, repo, tmp_path):
    fix_and_reset(repo)
    (tmp_path / "base").mkdir()
    (tmp_path / "base/large").write_bytes(bytes(1 << 20))
    store = open_store(tmp_path / "local", s3.bucket(tmp_path.name))
    base, workspace = layer_from_folder(store, tmp_path / "base"), layer_from_folder(store, root)
    assert not leaks.may_hold_repository(store, [base])
    assert "3 objects" in leaks.check(store, [base, workspace]).leaks[0]
    assert list((tmp_path / "local/v1/copies").iterdir()) == []


def test_a_missing_git_index_is_rebuilt(store, root, repo):
    layer = layer_from_folder(store, root)
    (record,) = contents(store, "landmarks")
    record.unlink()
    assert leaks.may_hold_repository(store, [layer])
    assert record.exists()
