"""What a user who has only `paceline-editor` can do to Secrets."""

import base64
import json

import pytest

from cluster_harness import in_busybox
from harness import until
from paceline.kube.resources import SECRETS

VALUE = "not for editors"


def secret(name, fields=None, **values):
    head = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}
    return head | {"stringData": values} | (fields or {})


@pytest.fixture
def as_editor(user):
    """Returns the variables with which a command is the editor's."""
    user.kubectl("create", "serviceaccount", "editor")
    whose = f"--serviceaccount={user.namespace}:editor"
    user.kubectl("create", "rolebinding", "editor", "--clusterrole=paceline-editor", whose)
    config = json.loads(user.kubectl("config", "view", "--minify", "--flatten", "-o", "json"))
    config["users"][0]["user"] = {"token": user.kubectl("create", "token", "editor").strip()}
    user.kube.create(SECRETS, in_namespace(user, secret("platform", password=VALUE)))
    return {"KUBECONFIG": str(user.write("editor.conf", json.dumps(config)))}


def in_namespace(user, obj):
    return obj | {"metadata": obj["metadata"] | {"namespace": user.namespace}}


def stored(user, name):
    found = user.kube.find(SECRETS, user.namespace, name)
    return found and {key: base64.b64decode(text).decode() for key, text in found["data"].items()}


def test_another_secret_is_neither_shown_nor_changed_nor_deleted(user, as_editor):
    before = user.kube.get(SECRETS, user.namespace, "platform")
    mine = {"name": "platform", "labels": {"paceline.dev/applied-with-job": "true"}}
    owner = {"apiVersion": "paceline.dev/v1", "kind": "PacelineJob", "name": "gone", "uid": "1"}
    owned = {"name": "platform", "ownerReferences": [owner]}
    account = {"name": "token", "annotations": {"kubernetes.io/service-account.name": "default"}}
    token = {"metadata": account, "type": "kubernetes.io/service-account-token"}
    copy = [{"op": "copy", "from": "/data/password", "path": "/type"}]

    def path(name, fields=None):
        return user.write(f"{name}.json", json.dumps(secret("platform", fields)))

    raw = SECRETS.path(user.namespace, "platform")
    for words in [
        ["get", "secret", "platform"],
        ["get", "secrets"],
        ["apply", "--server-side", "-o", "json", "-f", path("empty")],
        ["patch", "--type=json", "-f", path("empty"), "-p", json.dumps(copy)],
        ["replace", "--raw", raw, "-f", path("empty")],
        ["replace", "--raw", f"{raw}?dryRun=All", "-f", path("empty")],
        ["replace", "--raw", raw, "-f", path("labelled", {"metadata": mine})],
        ["replace", "--raw", raw, "-f", path("owned", {"metadata": owned})],
        ["delete", "--raw", raw],
        ["delete", "--raw", SECRETS.path(user.namespace)],
        ["create", "-f", path("token", token)],
    ]:
        said = user.kubectl("--kubeconfig", as_editor["KUBECONFIG"], *words, code=1)
        assert "forbidden" in said.lower(), words
        assert base64.b64encode(VALUE.encode()).decode() not in said
    job = in_busybox("true")
    refusal = user.apply(secret("platform", a="b"), job, env=as_editor, code=1).stderr
    assert "does not belong to a job" in refusal and not user.jobs()
    assert user.kube.list(SECRETS, user.namespace) == [before]

    # An administrator's change does not hand the Secret over, and the policy does not bind one.
    user.apply(secret("platform", a="b"), job)
    assert stored(user, "platform") == {"password": VALUE, "a": "b"}
    user.kubectl("--kubeconfig", as_editor["KUBECONFIG"], "delete", "--raw", raw, code=1)
    user.kubectl("create", "rolebinding", "admin", "--clusterrole=edit", "--user=teammate")
    user.kubectl("--as=teammate", "delete", "secret", "platform")
    assert not stored(user, "platform")


def test_a_jobs_own_secrets_and_code_can_be_applied_changed_and_deleted(user, as_editor):
    main = {"name": "main", "envFrom": [{"secretRef": {"name": "own"}}]}
    job = in_busybox("echo $A $(cat hello)", template={"spec": {"containers": [main]}})
    user.write("code/hello", "shipped")
    options = {"flags": ["--workdir", "code"], "env": as_editor}
    assert "first shipped" in user.run(secret("own", A="first", B="b"), job, **options).stdout
    user.apply(secret("own", A="second"), job, **options)
    assert stored(user, "own") == {"A": "second"}
    user("delete", "job", env=as_editor)
    until(lambda: not user.leftovers(), user.leftovers, pause=0.25)
    user.kubectl("--kubeconfig", as_editor["KUBECONFIG"], "delete", "secret", "own", "--wait=false")
    assert not stored(user, "own")
