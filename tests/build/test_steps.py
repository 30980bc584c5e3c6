"""RUN, the image's settings, the cache and the command line."""

import asyncio
import os
import signal
import subprocess

import pytest

import dsec
from tests.images.oci import ARCHITECTURE


def test_settings_reach_later_steps_and_the_image(project):
    image = project.build(
        r"""
        ARG BASE=nothing
        ARG SHARED=global
        FROM $BASE AS base
        CMD ["inherited"]
        FROM base
        LABEL a=b
        ARG SHARED
        ARG GIVEN=default HIDDEN=argument
        ENV OLD two words
        ENV HIDDEN=env PATH=/opt/bin:$PATH QUOTED="${GIVEN}'s ${UNSET:-fallback}"
        RUN echo 'ann:x:1000:50::/home/ann:/bin/sh' >>/etc/passwd
        USER ann
        WORKDIR /work
        WORKDIR $GIVEN
        RUN echo "$SHARED $HIDDEN $OLD ${BASE-unseen} $(id -u)" >seen
        RUN ["touch", "$literal"]
        SHELL ["/bin/sh", "-ec"]
        ENTRYPOINT echo $OLD
        """,
        build_args={"BASE": "busybox", "GIVEN": "given", "SPARE": "1"},
    )
    assert project.sh("cat seen; ls; stat -c %u:%g /work .; echo ${GIVEN-gone}") == [
        *("global env two words unseen 1000", "$literal", "seen", "1000:50", "1000:50", "gone")
    ]
    assert (image.user, image.workdir) == ("ann", "/work/given")
    assert image.env["QUOTED"] == "given's fallback"
    assert image.env["PATH"].startswith("/opt/bin:/usr/local/sbin:")
    assert (image.entrypoint, image.cmd) == (("/bin/sh", "-ec", "echo $OLD"), ())
    assert [line for line in project.messages if line.startswith("note")] == [
        "note: no ARG takes the build argument SPARE",
    ]


def test_the_settings_for_a_main_process_are_kept_and_inherited(project):
    image = project.build(
        """
        FROM busybox AS base
        ARG DATA=/data
        VOLUME $DATA logs/
        HEALTHCHECK --interval=1m30s --start-period=250ms --retries=2 CMD test -e $READY || exit 1
        STOPSIGNAL SIGRTMIN+3
        FROM base
        VOLUME ["/more", "/data"]
        RUN mkdir /data && echo kept >/data/file
        """
    )
    assert (image.volumes, image.stop_signal) == (("/data", "/logs", "/more"), "SIGRTMIN+3")
    assert image.healthcheck == dsec.Healthcheck(
        test=("CMD-SHELL", "test -e $READY || exit 1"), interval=90, start_period=0.25, retries=2
    )
    with project.client.create(project.name) as sandbox:
        assert sandbox.read("/data/file") == b"kept\n"
        assert sandbox.pack_changes().image.healthcheck == image.healthcheck
    assert project.build(f"FROM {project.name}\nHEALTHCHECK NONE").healthcheck.test == ("NONE",)


def test_a_bases_triggers_run_once(project):
    base = project.build(
        """
        FROM busybox
        ONBUILD COPY --from=tools /tool /
        onbuild RUN <<EOF
        cat /tool - >>/log <<TEXT
        ONBUILD as text
        TEXT
        EOF
        """
    )
    assert len(base.onbuild) == 2
    image = project.build(
        f"""
        FROM busybox AS tools
        RUN echo tool >/tool
        FROM {project.name} AS child
        ONBUILD RUN echo stage >>/log
        FROM child
        RUN echo own >>/log
        """
    )
    assert project.sh("cat /log") == ["tool", "ONBUILD as text", "stage", "own"]
    assert image.onbuild == ()


def test_the_later_of_an_arg_and_an_env_wins_but_the_image_keeps_its_env(project):
    image = project.build(
        """
        FROM busybox AS base
        ENV X=20 Y=20 Z=20
        FROM base
        ARG X=18 Y=18 Z
        ENV Y=22 COPIED=$X
        RUN echo $X $Y $Z
        """
    )
    assert "| 18 22 20" in project.messages
    assert (image.env["X"], image.env["COPIED"]) == ("20", "18")


def test_the_predefined_arguments(project, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "vax")  # the client is not like the nodes
    image = project.build(
        f"""
        FROM --platform=linux/{ARCHITECTURE} busybox
        ARG TARGETARCH
        RUN echo $TARGETARCH $http_proxy $HTTP_PROXY ${{no_proxy-unset}}
        """,
        build_args={"http_proxy": "http://127.0.0.1:1", "NO_PROXY": ""},
    )
    assert f"| {ARCHITECTURE} http://127.0.0.1:1 http://127.0.0.1:1 unset" in project.messages
    assert not any(line.startswith("note") for line in project.messages)
    assert "http_proxy" not in image.env
    project.build(build_args={"http_proxy": "http://127.0.0.1:2"})
    assert project.cached_lines() == [3]


def test_heredocs(project):
    project.build(
        """
        FROM busybox
        ENV V=value
        RUN <<EOF
        echo $V >/script
        rm /etc/group
        EOF
        RUN <<EOF
        #!/usr/bin/awk -f
        BEGIN { print 6 * 7 >"/awk" }
        EOF
        RUN cat <<-A >/a && cat <<'B' >/b
        \t$V
        \tA
        $V
        B
        COPY <<one <<"two" /docs/
        "$V"
        one
        $V
        two
        """
    )
    assert project.sh("cat /script /awk /a /b /docs/one /docs/two; ! test -e /etc/group") == [
        *("value", "42", "value", "$V", '"value"', "$V")
    ]


def test_only_what_changed_is_built_again(project):
    project.write({"early": "1", "late": "1", "ignored": "1", ".dockerignore": "ignored"})
    first = project.build(
        """
        FROM busybox AS unneeded
        RUN false
        FROM busybox
        WORKDIR /app
        COPY early ignore[d] ./
        RUN cat /proc/sys/kernel/random/uuid >one
        ARG N=1
        RUN cat /proc/sys/kernel/random/uuid >two
        COPY late .
        """
    )
    made = len(project.sandboxes())
    os.utime(project.folder / "early", (1, 1))
    project.write({"ignored": "2"})
    assert project.build().layers == first.layers
    assert len(project.sandboxes()) == made

    project.write({"late": "2"})
    assert project.build().layers[:-1] == first.layers[:-1]
    assert project.cached_lines() == [4, 5, 6, 8]
    project.build(build_args={"N": "2"})
    assert project.cached_lines() == [4, 5, 6]
    (project.folder / "early").chmod(0o755)
    project.build()
    assert project.cached_lines() == [4]
    assert project.build(no_cache=True).layers[-2] != first.layers[-2]
    assert project.cached_lines() == []
    with pytest.raises(dsec.BuildFailed):
        project.build(target="unneeded")


def test_a_failed_run_is_reported_and_leaves_nothing(project):
    with pytest.raises(dsec.BuildFailed, match="Dockerfile:3: RUN failed with exit code 7") as info:
        project.build("FROM busybox\n\nRUN seq 20000; printf 'a\\rlast'; exit 7", memory_mb=77)
    assert (info.value.line, info.value.exit_code) == (3, 7)
    assert info.value.output.endswith("19999\n20000\na\nlast")
    assert len(info.value.output) < 1000
    assert [line for line in project.messages if line[2:].isdigit()] == [
        f"| {n}" for n in range(1, 20001)
    ]
    assert {tuple(row.values()) for row in project.sandboxes()} == {("ended", 77)}
    with pytest.raises(dsec.NotFound):
        project.client.inspect_image(project.name)


def test_a_run_has_a_time_limit(project):
    with pytest.raises(dsec.BuildFailed, match="ran out of time") as info:
        project.build("FROM busybox\nRUN sleep 100", timeout=0.1)
    assert info.value.reason == "timed_out"


@pytest.mark.parametrize(
    ("ending", "options", "message"),
    [
        ("STOPSIGNAL NO", {}, "Dockerfile:3: STOPSIGNAL"),
        ("", {"target": "other"}, "no stage 'other'"),
        ("", {"build_args": {"A": "\0"}}, "argument A must be UTF-8 text"),
        ("", {"timeout": -1}, "timeout"),
        ("", {"memory_mb": 1}, "memory_mb"),
        ("", {"memory": 1}, "no argument 'memory'"),
    ],
)
def test_a_mistake_is_found_before_anything_runs(project, ending, options, message):
    with pytest.raises(dsec.InvalidRequest, match=message):
        project.build(f"FROM busybox\nRUN date >/date\n{ending}", **options)
    assert project.sandboxes() == []


async def test_cancelling_stops_the_sandbox(cluster, project):
    project.write({"Dockerfile": "FROM busybox\nRUN echo up; sleep 100"})
    async with dsec.AsyncClient(cluster.url) as client:

        def progress(line):
            if line == "| up":
                task.cancel()

        task = asyncio.create_task(
            client.build_image(project.folder, project.name, progress=progress)
        )
        with pytest.raises(asyncio.CancelledError):
            await task
    assert {row["state"] for row in project.sandboxes()} == {"ended"}


def test_the_command_line(cluster, project, tmp_path):
    file = tmp_path / "other"
    file.write_text("from busybox as a\narg A B\nrun echo $A$B\nfrom a\nrun echo up; sleep 100")
    arguments = ["image", "build", project.folder, project.name, "-f", file]
    flags = ["--target", "a", "--build-arg", "A=x=", "--build-arg", "B", "--no-cache"]
    done = cluster.dsec(*arguments, *flags, env={"B": "y"})
    assert done.stdout == f"{project.name}\n"
    assert "| x=y\n" in done.stderr

    with cluster.spawn(*arguments, stderr=subprocess.PIPE, text=True) as process:
        assert "| up\n" in process.stderr
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert {row["state"] for row in project.sandboxes()} == {"ended"}

    file.write_text("FROM busybox\nRUN echo why; false")
    failed = cluster.dsec(*arguments, check=False)
    assert failed.returncode == 1
    assert failed.stderr.endswith(f"| why\ndsec: {file}:2: RUN failed with exit code 1\n")


def test_a_built_in_base_that_is_named_as_for_docker_gets_a_warning(project, caplog):
    project.build("FROM busybox")
    assert "built-in" not in caplog.text
    project.build("FROM busybox:latest")
    assert "built-in image" in caplog.text
    assert "docker.io/busybox:latest" in caplog.text
