from tests.waiting import until


def test_a_refused_system_call_is_open_to_sql(client, create):
    sandbox = create("busybox")
    assert sandbox.run("mount -t tmpfs none /tmp").exit_code != 0
    query = "select guard, detail, count from guards where sandbox_id = ?"
    (row,) = until(lambda: client.sql(query, [sandbox.id]))
    assert (row["guard"], row["detail"]) == ("syscall", "mount")
    assert row["count"] >= 1
