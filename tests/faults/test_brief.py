"""The brief form of the fault tests, and proof that their audit can fail."""

import copy
from concurrent.futures import ThreadPoolExecutor, wait

import dsec
from tests.faults import audit as checks
from tests.faults.audit import audit
from tests.faults.burst import PATIENCE, Burst
from tests.waiting import until


def test_a_burst_goes_through_three_faults_in_a_row(deployment):
    client, node = deployment.client, deployment.nodes[0]
    with Burst(client) as burst, ThreadPoolExecutor() as threads:
        deployment.leader().kill("nats")
        burst.advance()
        deployment.holder("placement").kill("services")
        burst.advance()
        node.cut_off()
        held_up = threads.submit(burst.append, burst.residents[node.name][0])
        assert wait([held_up], timeout=2).not_done
        node.reconnect()
        held_up.result()
        burst.advance()
    audit(deployment, burst)


def test_the_audit_finds_each_kind_of_damage(deployment):
    client = deployment.client
    with Burst(client) as burst:
        pass
    ledger, (node, (sandbox, process)) = burst.ledger, next(iter(burst.residents.items()))

    def says(found, *words):
        return all(any(word in each for each in found) for word in words)

    process.kill()
    assert says(checks.dead_residents(burst), f"the process on {node} is dead")
    assert says(checks.dead_residents(burst, lost=burst.residents), "should be lost")
    assert says(checks.leaks(deployment), "quota", "/cgroup/", "backing_file", "/containers/")
    assert says(checks.gaps_in_history(client, ledger), f"{sandbox.id} on {node} ended as None")

    sandbox.run("head -n 1 /lines >>/lines; sed -i 2d /lines")
    stale = checks.rows_in_the_file(deployment.control[0], ledger)
    for each, _ in burst.residents.values():
        burst.retire(each)
    assert says(checks.wrong_lines(ledger), "ran 2 times", "ran 0 times")
    assert stale != checks.rows_in_the_answer(client, ledger)
    until(lambda: not checks.leaks(deployment), PATIENCE)

    forged = copy.deepcopy(ledger)
    forged.created.add("never")
    forged.commands.add((sandbox.id, "never"))
    forged.errors[sandbox.id].append(dsec.SandboxLost("for no reason"))
    assert not checks.gaps_in_history(client, ledger)
    assert says(checks.gaps_in_history(client, forged), "create of never", "is there 0 times")
    assert says(checks.wrong_errors(client, forged, lost=["another"]), "for no reason")
