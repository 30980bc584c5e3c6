"""A harness names images as it would to Docker. These come from a real registry on loopback."""

import pytest

from tests.images import oci
from tests.layers.archives import entry, tar_of

SCRIPT = """
import asyncio, sys
from dsec.harnesses import inspect_ai, mini_swe_agent

async def through_inspect(image, provider=inspect_ai.DsecEnvironment):
    await provider.task_init("task", image)
    environments = await provider.sample_init("task", image, {})
    print(await environments["default"].read_file("/note"))
    await provider.task_cleanup("task", image, True)

asyncio.run(through_inspect(sys.argv[1]))
environment = mini_swe_agent.DsecEnvironment(image=sys.argv[2], interpreter=["sh", "-c"])
print(environment.execute({"command": "cat /note"})["output"])
"""


@pytest.mark.slow
def test_a_missing_image_is_pulled(harness, tmp_path):
    layout = oci.Layout(tmp_path / "layout")
    path = layout.index(v=layout.image(oci.busybox(), tar_of(entry("note", b"pulled"))))
    with oci.registry(tmp_path) as address:
        names = [f"{address}/task-1:v", f"{address}/task-2:v"]
        for name in names:
            oci.skopeo_copy("--dest-tls-verify=false", f"oci:{path}:v", f"docker://{name}")
        assert harness("python", "-c", SCRIPT, *names).stdout == "pulled\npulled\n"
