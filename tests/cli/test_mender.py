import pytest

from dsec_cli.cluster.home import Home
from dsec_cli.cluster.mender import Mender
from dsec_events.projects import Roll


class Server:
    restarts = 0

    async def restart(self):
        self.restarts += 1


@pytest.mark.parametrize(
    ("account", "subject", "restarts"),
    [
        ("node-new", "api.*.node.new.*", [0, 1, 1]),
        ("platform", "_R_.p8Ok2a.>", [1, 1, 1]),
        ("platform", "_INBOX.qeL7RxFW.*", [1, 1, 1]),
        ("node-removed", "api.*.node.removed.*", [0, 0, 0]),
        ("node-new", "_INBOX.qeL7RxFW.*", [0, 0, 0]),
        ("$SYS", "$JSC.CI.platform.EVENTS.6Uw9lXBc", [0, 0, 0]),
    ],
)
async def test_only_a_lasting_subscription_in_a_known_account_is_worth_a_restart(
    tmp_path, account, subject, restarts
):
    (home := Home(tmp_path)).make()
    mender, seen = Mender(home, server := Server()), []
    line = f'[ERR] rid:10 - Unknown account "{account}" for remote subject "{subject}"\n'
    home.log("nats").write_text(line)
    for nodes in ({}, {"new": ""}, {"new": ""}):
        await mender.look(None, Roll(1, {}, nodes=nodes))
        seen.append(server.restarts)
    assert seen == restarts
