from harness import manifest, until


def spares(user):
    return user.status()["roles"]["worker"]["spares"]


def test_a_warm_spare_takes_a_lost_replicas_place_and_can_be_removed_by_name(user):
    user.apply(manifest(replicas=2, minReplicas=1, spares=1))
    first = user.ranks(1, 2)[0]
    user.says("1 of 1 spare ready")
    assert "2/2+1" in user("get").stdout
    spare = user.supervisor_pid("worker", 2)
    user.host.kill(first["supervisor"])
    promoted, _ = user.ranks(2, 2)
    assert (promoted["supervisor"], promoted["env"]["PACELINE_INDEX"]) == (spare, "0")
    until(lambda: spares(user) == {"desired": 1, "ready": 1, "indexes": "0"})
    assert "has worker-1, worker-2" in user("scale", "job", "--remove", "worker-0", code=2).stderr
    user("scale", "job", "--remove", "worker-2")
    until(lambda: [each["phase"] for each in user.requests().values()] == ["Succeeded"])
    assert not user.host.alive(spare)
    assert user.finish()["counts"] == {"failures": 1, "disruptions": 0, "resizes": 1}
    assert [event["round"] for event in user.events()] == [1, 1, 2, 2, 3]
