import asyncio
import io
import random

import e2b
import httpx
import pytest
from e2b import AsyncSandbox, FileType

from tests.cluster import until
from tests.gateways.e2b.conftest import headers_of, http

OCTETS = {"Content-Type": "application/octet-stream"}


def test_files_are_written_as_root_and_belong_to_the_user(sandbox):
    files = sandbox.files
    written = files.write("/etc/new/a", "ü", metadata={"Origin": "a b"})
    assert (written.name, written.path, written.metadata) == ("a", "/etc/new/a", {"origin": "a b"})
    info = files.get_info("/etc/new/a")
    assert (info.type, info.size, info.mode, info.permissions) == (
        FileType.FILE,
        2,
        0o644,
        "-rw-r--r--",
    )
    assert (info.owner, info.group, info.metadata) == ("user", "user", {"origin": "a b"})
    assert (files.get_info("/etc/new").owner, files.read("/etc/new/a")) == ("user", "ü")
    assert files.write("empty", "", user="root").path == "/root/empty"
    assert files.read("/root/empty") == ""

    paths = ['/tmp/it\'s "a" \\ ü; b', "~/b/c"]
    several = files.write_files([{"path": path, "data": path} for path in paths])
    assert [each.path for each in several] == [paths[0], "/home/user/b/c"]
    assert [*map(files.read, paths)] == paths
    with pytest.raises(e2b.FileNotFoundException):
        files.read("absent")
    for on_a_folder in (lambda: files.read("/etc"), lambda: files.write("/etc", "")):
        with pytest.raises(e2b.InvalidArgumentException):
            on_a_folder()


def test_a_large_file_goes_each_way_in_each_encoding(sandbox):
    data = random.Random(0).randbytes(1 << 20) * 3 + b"\r\n--"
    for options in ({}, {"use_octet_stream": False}, {"gzip": True}):
        sandbox.files.write("large", io.BytesIO(data), **options)
        assert b"".join(sandbox.files.read("large", format="stream")) == data
        sandbox.files.remove("large")


def test_a_download_whose_sandbox_ends_does_not_look_complete(sandbox):
    sandbox.commands.run("truncate -s 200M large")
    chunks = sandbox.files.read("large", format="stream")
    next(chunks)
    sandbox.kill()
    with pytest.raises(httpx.TransportError):
        sum(map(len, chunks))


def test_folders_are_made_listed_renamed_and_removed(sandbox):
    files = sandbox.files
    assert [files.make_dir("/srv/a/it's $b"), files.make_dir("/srv/a")] == [True, False]
    files.write("/srv/a/it's $b/deep", "", metadata={"k": "v"})
    assert files.rename("/srv/a/it's $b", "/srv/c/d").type == FileType.DIR
    sandbox.commands.run("ln -s c/d /srv/link; ln -s absent /srv/void")
    listed = {each.path: each for each in files.list("/srv", depth=2)}
    assert [*listed] == ["/srv/a", "/srv/c", "/srv/c/d", "/srv/link", "/srv/void"]
    assert {each.owner for each in listed.values()} == {"user"}
    link = listed["/srv/link"]
    assert (link.symlink_target, link.symlink_target_type) == ("/srv/c/d", FileType.DIR)
    assert [(it.path, it.metadata) for it in files.list("/srv/link")] == [
        ("/srv/link/deep", {"k": "v"})
    ]
    for on_a_file in (files.make_dir, files.list, files.watch_dir):
        with pytest.raises(e2b.InvalidArgumentException):
            on_a_file("/etc/passwd")
    files.remove("/srv")
    files.remove("/srv")
    assert (files.exists("/srv"), files.exists("/etc")) == (False, True)
    for missing in (files.list, files.get_info, files.watch_dir, lambda it: files.rename(it, "b")):
        with pytest.raises(e2b.FileNotFoundException):
            missing("/srv")


def test_a_polled_watcher_gives_each_event_once(sandbox):
    watcher, seen = sandbox.files.watch_dir("~", recursive=True, include_entry=True), []

    def poll_until(last):
        def poll():
            seen.extend(watcher.get_new_events())
            return seen and seen[-1].type.value == last

        until(poll)

    sandbox.files.write("a", "text")
    poll_until("write")
    sandbox.commands.run("chmod 600 a; mv a b; rm b")
    poll_until("remove")
    kinds = ["create a", "write a", "chmod a", "rename a", "create b", "remove b"]
    assert [f"{each.type.value} {each.name}" for each in seen] == kinds
    assert (seen[1].entry.size, seen[-1].entry, watcher.get_new_events()) == (4, None, [])
    watcher.stop()
    with pytest.raises(e2b.NotFoundException):
        watcher.stop()


async def test_a_streamed_watcher_gives_events_and_hears_of_the_sandboxs_end(small, pointed):
    async with await AsyncSandbox.create(small, allow_internet_access=False) as sandbox:
        seen = asyncio.Queue()
        await sandbox.files.watch_dir("/tmp", seen.put_nowait, seen.put_nowait, recursive=True)
        await sandbox.files.make_dir("/tmp/a/b")
        while (await seen.get()).name != "a/b":
            pass
    while not isinstance(last := await seen.get(), Exception):
        assert last is not None
    assert isinstance(last, e2b.SandboxNotRunningException)


def test_a_signed_url_opens_one_file_of_one_sandbox_for_one_verb(create, sandbox):
    other = create(allow_internet_access=False)
    up, down = sandbox.upload_url("a b+"), sandbox.download_url("a b+", use_signature_expiration=99)
    assert http("POST", up, b"data", OCTETS)[0] == 200
    assert (http("GET", down), other.files.exists("a b+")) == ((200, b"data"), False)
    expired = sandbox.download_url("a b+", use_signature_expiration=-9)
    for url in (up, expired, down.replace("path=a", "path=b"), down + "&username=root"):
        assert http("GET", url)[0] == 401
    assert http("POST", down, b"", OCTETS)[0] == 401


def test_a_damaged_upload_writes_nothing(sandbox):
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    unfinished = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\ntext'
    for body, headers in (
        (unfinished, form),
        (b"", {"Content-Type": "multipart/form-data"}),
        (b"\x1f\x8b\x08\0\0\0\0\0\0\0", OCTETS | {"Content-Encoding": "gzip"}),
    ):
        assert http("POST", "/files?path=a", body, headers | headers_of(sandbox))[0] == 400
    assert not sandbox.files.exists("a")
