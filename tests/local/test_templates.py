"""Pod templates, run as local processes."""

from harness import manifest

SECRET = {
    "apiVersion": "v1",
    "kind": "Secret",
    "metadata": {"name": "keys"},
    "data": {"token": "czNjcjN0"},
}
CONFIG = {
    "apiVersion": "v1",
    "kind": "ConfigMap",
    "metadata": {"name": "config"},
    "data": {"lr": "0.1"},
}


def templated(container, **pod):
    return manifest(
        command=None, template={"spec": {"containers": [{"name": "main", **container}], **pod}}
    )


def test_variables_references_and_the_short_fields_over_them(user):
    container = {
        "command": ["sh", "-c"],
        "args": [
            "echo $(POD) $(BOTH) $C_lr $OVER $(RANK) '$$(POD) $(UNKNOWN)'; test $TOKEN = s3c'r3t'"
        ],
        "envFrom": [{"prefix": "C_", "configMapRef": {"name": "config"}}],
        "env": [
            {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "token"}}},
            {"name": "BOTH", "value": "$(POD)!"},
            {"name": "OVER", "value": "template"},
        ],
    }
    job = templated(container)
    job["spec"]["roles"]["worker"]["env"] = {"OVER": "short"}
    assert "the ConfigMap config is not in the file" in user.run(job, SECRET, code=2).stderr
    assert "s3cr3t" not in user.apply(job, SECRET, CONFIG, flags=["--dry-run"]).stdout
    done = user.run(job, SECRET, CONFIG)
    assert done.stdout == "[rank 0] job-worker-0 job-worker-0! 0.1 short 0 $(POD) $(UNKNOWN)\n"
    assert "s3cr3t" not in user("get", "job", "-o", "json").stdout


def test_volumes_and_init_containers(user):
    user.write("local/input", "data")
    mounts = [{"name": name, "mountPath": f"/mnt/{name}"} for name in ("work", "keys", "claim")]
    job = templated(
        {
            "command": ["cat", "/mnt/work/made", "/mnt/keys/token", "/mnt/claim/input"],
            "volumeMounts": mounts,
        },
        initContainers=[
            {
                "name": "make",
                "command": ["sh", "-c", "echo made > /mnt/work/made"],
                "volumeMounts": mounts[:1],
            }
        ],
        volumes=[
            {"name": "work", "emptyDir": {}},
            {"name": "keys", "secret": {"secretName": "keys"}},
            {"name": "claim", "persistentVolumeClaim": {"claimName": "big"}},
        ],
        tolerations=[{"operator": "Exists"}],
    )
    (warning,) = user("validate", "-f", user.write("job.yaml", [job, SECRET])).stderr.splitlines()
    assert "spec.tolerations" in warning
    assert "--mount /mnt/claim=DIR" in warning
    done = user.run(job, SECRET, flags=["--mount", "/mnt/claim=local"])
    assert done.stdout == "[rank 0] made\n[rank 0] s3cr3tdata\n"


def test_a_failing_init_container_spends_the_budget(user):
    job = templated(
        {"command": ["true"]}, initContainers=[{"name": "fetch", "command": ["sh", "-c", "exit 7"]}]
    )
    assert "init container fetch of worker-0 exited with code 7" in user.run(job, code=7).stderr
    assert user.status()["counts"]["failures"] == 4


def test_the_command_flag_stands_in_for_an_images_entrypoint(user):
    done = user.run(
        templated({"image": "trainer:1", "args": ["--lr", "1"]}), flags=["--command", "echo 'a b'"]
    )
    assert done.stdout == "[rank 0] a b --lr 1\n"


def test_a_shells_own_dollars_survive_in_the_short_fields(user):
    user.write("inner/file", "")
    job = manifest(
        command=["sh", "-c", "[ $$ -gt 1 ] && echo $(A) $(ls)"], env={"A": "a"}, workingDir="inner"
    )
    assert user.run(job).stdout == "[rank 0] a file\n"
