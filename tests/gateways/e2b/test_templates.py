import e2b
import pytest
from e2b import Template

from tests.gateways.e2b.conftest import http

ODD = "a \"b\" 'c' \\ `d` $(e)\nf"


def test_a_template_has_its_steps_and_starts_its_server(create, small, tmp_path):
    for name in ("site/index.html", "a.sh", "b.sh", "unused"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    template = (
        Template(file_context_path=tmp_path)
        .from_template(small)
        .run_cmd("echo built by $(whoami) in $PWD | tee built")
        .set_envs({"ODD": ODD, "LONGER": "$PATH:/more"})
        .set_user("agent")
        .set_workdir("/srv/it's $here")
        .copy("site", "www")
        .copy("*.sh", "/opt/", user="root", mode=0o755)
        .set_start_cmd("httpd -f -p 8000 -h www", e2b.wait_for_port(8000))
    )
    lines = []
    assert not Template.exists("web")
    built = Template.build(template, "web:v1", cpu_count=1, on_build_logs=lines.append)
    assert "built by user in /home/user" in [line.message for line in lines]
    sandbox = create("web:v1", allow_internet_access=False)
    assert http("GET", "/", None, {"Host": sandbox.get_host(8000)}) == (200, b"site/index.html")
    result = sandbox.commands.run('whoami; pwd; echo "${LONGER#*/bin:}"; printf %s "$ODD"')
    user, folder, longer, odd = result.stdout.split("\n", 3)
    assert (user, folder, longer.endswith(":/more"), odd) == ("agent", "/srv/it's $here", True, ODD)
    copied = [(it.name, it.owner, it.mode) for it in sandbox.files.list("/opt")]
    assert copied == [("a.sh", "root", 0o755), ("b.sh", "root", 0o755)]
    assert (sandbox.get_info().cpu_count, sandbox.get_info().memory_mb) == (1, 1024)

    assert Template.assign_tags("web:v1", ["default", "old"]).build_id == built.build_id
    Template.remove_tags("web", "old")
    assert sorted(each.tag for each in Template.get_tags("web")) == ["default", "v1"]
    assert Template.get_info("web").default_build.cpu_count == 1
    assert [sorted(it.tags) for it in Template.list_builds("web").next_items()] == [
        ["default", "v1"]
    ]
    assert {"web", small} <= {each.template_id for each in Template.list().next_items()}
    assert [*map(Template.exists, ["web", f"web:{built.build_id}", "web:old"])] == [
        True,
        True,
        False,
    ]
    assert [Template.delete("web"), Template.delete("web"), Template.delete("busybox")] == [
        True,
        False,
        False,
    ]


def test_a_failed_step_or_start_names_its_cause_and_leaves_no_template(small, pointed):
    failing = Template().from_template(small).set_envs({"A": "b"}).run_cmd("echo why; exit 3")
    with pytest.raises(e2b.BuildException, match=r"^RUN failed with exit code 3.*\nwhy"):
        Template.build(failing, "failing")
    never_ready = Template().from_template(small).set_start_cmd("echo oops; exit 4", "false")
    with pytest.raises(e2b.BuildException, match="oops"):
        Template.build(never_ready, "failing")
    assert not Template.exists("failing")
