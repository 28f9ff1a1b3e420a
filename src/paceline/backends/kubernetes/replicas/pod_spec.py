"""Builds a replica's pod from its role's template, with as few changes as possible."""

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from paceline.api.manifest import Job
from paceline.api.overlay import env_of, labels_of, pod_of
from paceline.api.quantities import parse_quantity
from paceline.api.status import Slot
from paceline.backends.certificates import relay_certificate
from paceline.backends.kubernetes import conventions
from paceline.backends.kubernetes.conventions import derived_name
from paceline.backends.kubernetes.job_object import Owner
from paceline.backends.kubernetes.replicas import names, secret_uses
from paceline.errors import FieldError
from paceline.frameworks import framework_of, port_of, role_policy_of
from paceline.frameworks.generic import identity
from paceline.json_types import Json
from paceline.lifecycle.replica_actions import OVERDUE_SECONDS
from paceline.protocol import messages

PORT = 8443  # on which the operator accepts supervisors
INJECTOR = "paceline"
TOKEN_KEY = "token"
_BUNDLE, _SCRATCH, _CREDENTIALS = "/.paceline", "/.paceline-scratch", "/.paceline-credentials"
_MEMORY = "/.paceline-memory"
_WORKDIR, _ARCHIVE = "/workdir", "/.paceline-archive"
_INTERPRETER = [
    *(f"{_BUNDLE}/lib/ld.so", "--library-path", f"{_BUNDLE}/lib"),
    *(f"{_BUNDLE}/bin/python", "-I", "-S", "-B"),
]
_SUPERVISOR = [*_INTERPRETER, f"{_BUNDLE}/src/paceline/supervisor/__main__.py", "--"]
_GATE = "/.paceline-gate"
_WAIT_AT_GATE = f"""import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
while not open("{_GATE}/open").read(): time.sleep(0.05)"""
_RESULT_FILE = "/dev/termination-log"
_SHARED_RESOURCES = ("cpu", "memory", "ephemeral-storage")
_SSH_FILES = ("id_rsa", "id_rsa.pub", "authorized_keys")


@dataclass(frozen=True)
class Installation:
    """How the operator is installed: its image, and where supervisors reach it."""

    node: str  # the operator's own
    image: str
    hosts: Sequence[str]
    port: int
    pull_policy: str | None = None
    pull_secrets: Sequence[str] = ()


def credential_name(owner: Owner, digest: str) -> str:
    return derived_name(owner.name, owner.uid, digest)


def _ssh_secret_name(owner: Owner) -> str:
    return derived_name(f"{owner.name}-ssh", owner.uid)


def ssh_secret(owner: Owner) -> Json:
    """Returns a Secret with a new key. Images expect the name id_rsa, whatever the key's type."""
    key, text = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding
    private = key.private_bytes(
        text.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    public = key.public_key().public_bytes(text.OpenSSH, serialization.PublicFormat.OpenSSH)
    line = public.decode() + "\n"
    return {
        "metadata": owner.metadata(_ssh_secret_name(owner)),
        "immutable": True,
        "stringData": {"id_rsa": private.decode(), "id_rsa.pub": line, "authorized_keys": line},
    }


def setup(job: Job, owner: Owner, slot: Slot) -> messages.Setup:
    """Returns the setup for a pod's supervisor. The pod's spec supplies the command."""
    role_name, policy = slot[0], role_policy_of(job, slot[0])
    pod = pod_of(job, role_name)
    spec = job.spec.roles[role_name].template.get("spec", {})
    written = {} if pod.main_at is None else spec["containers"][pod.main_at]
    directory = "." if posixpath.isabs(pod.main.working_dir) else pod.main.working_dir
    result = messages.Setup(
        main=messages.Container(
            name=pod.main.name, command=[], env={}, cwd=directory, sidecar=False
        ),
        helpers=[],
        processes=job.spec.roles[role_name].processes,
        warm=job.spec.warm_start,
        takes_over_torchrun=framework_of(job, role_name).takes_over_torchrun,
        inherited={},
        files={},
        folders=[],
        scratch=_SCRATCH,
        log_prefix="",
        launcher_socket=f"{_SCRATCH}/launcher",
        result_file=written.get("terminationMessagePath") or _RESULT_FILE,
        duty=policy.duty,
    )
    if port := port_of(job, role_name):
        result["own_port"] = port
    if policy.stable_name:
        result["own_name"] = names.dns_name(job, owner, slot)
    if keys := framework_of(job, role_name).ssh_directory(job):
        result["ssh_key"] = f"{keys}/{_SSH_FILES[0]}"
    if policy.duty == "host":
        result["certificate"] = relay_certificate()
    own = [f"{_CREDENTIALS}/{TOKEN_KEY}", *filter(None, [result.get("ssh_key")])]
    result["secrets"] = {
        "variables": secret_uses.secret_variables(written),
        "paths": secret_uses.secret_paths(written, spec) + own,
    }
    return result


def _has_confidential_role(job: Job) -> bool:
    for role in job.spec.roles.values():
        spec = role.template.get("spec") or {}
        short = {"env": _variables(role.env), "command": role.command}
        for container in [short, *(spec.get("containers") or ())]:
            if secret_uses.has_secrets(container, spec) or secret_uses.written_credentials(
                container
            ):
                return True
    return False


def check(job: Job, owner: Owner, installation: Installation) -> None:
    """Raises FieldError for a template from which no pod can be built for the API server."""
    for role in job.spec.roles:
        written = job.spec.roles[role].pod.metadata
        for key in (*written.labels, *written.annotations, *labels_of(job, (role, 0))):
            if key.startswith("paceline.dev/") and key != conventions.HARMLESS_SIDECARS:
                at = ("spec", "roles", role, "template", "metadata")
                raise FieldError(at, f"{key} is reserved for Paceline; remove it")
        try:
            PodBuilder(job, owner, (role, 0), 1, installation, "", ["node"]).supervised("", "")
        except (AttributeError, LookupError, TypeError, ValueError):
            problem = "a field has the wrong type; see `kubectl explain pod.spec`"
            raise FieldError(("spec", "roles", role, "template"), problem) from None


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _variables(values: Mapping[str, str]) -> list[Json]:
    return [{"name": name, "value": value} for name, value in values.items()]


def _as_file(annotation: str, path: str) -> Json:
    """Returns an annotation as a file. It is updated in a second, and a ConfigMap in a minute."""
    field = {"fieldPath": f"metadata.annotations['{annotation}']"}
    return {"downwardAPI": {"items": [{"path": path, "fieldRef": field}]}}


class PodBuilder:
    """Builds one pod. Call either `supervised` or `unwrapped`, once."""

    def __init__(
        self,
        job: Job,
        owner: Owner,
        slot: Slot,
        incarnation: int,
        installation: Installation,
        workdir: str,
        avoid: Sequence[str],
    ) -> None:
        self._job, self._owner, self._slot, self._incarnation = job, owner, slot, incarnation
        self._installation, self._workdir = installation, workdir
        self._role, self._framework = job.spec.roles[slot[0]], framework_of(job, slot[0])
        template = _without_nulls(self._role.template)
        assert isinstance(template, dict)
        self._spec: Json = template.get("spec", {})
        view = pod_of(job, slot[0])
        self._spec["containers"] = self._spec.get("containers") or [{}]
        self._main: Json = self._spec["containers"][view.main_at or 0]
        self._main.setdefault("name", view.main.name)
        self._metadata = self._build_metadata(template.get("metadata", {}), avoid)
        self._apply_role_fields(view.main.working_dir)
        self._apply_job_fields()
        self._avoid(avoid)

    def supervised(self, authority: str, credential: str) -> Json:
        main, installation = self._main, self._installation
        if copies := secret_uses.copies_of_sources(main):
            main["envFrom"] += copies
        relays = role_policy_of(self._job, self._slot[0]).duty != "ranks"
        if relays and _has_confidential_role(self._job):
            self._metadata["annotations"][conventions.RELAYS_SECRETS] = "true"
        self._inject(bundle=True)
        self._mount(main, "paceline-scratch", _SCRATCH, {"emptyDir": {}})
        # Not in /dev/shm, which may be the node's own and would then never be freed.
        self._mount(main, "paceline-memory", _MEMORY, {"emptyDir": {"medium": "Memory"}})
        main["env"] += _variables({messages.MEMORY_VARIABLE: _MEMORY})
        for at, directory in enumerate(self._framework.directories(self._job, self._slot[0])):
            if directory not in self._mounted():
                self._mount(main, f"paceline-files-{at}", directory, {"emptyDir": {}})
        self._mount_ssh_keys()
        sources = [
            {"secret": {"name": credential_name(self._owner, credential)}},
            _as_file(conventions.AUTHORITY, "authority"),
        ]
        volume = {"projected": {"sources": sources}}
        self._mount(main, "paceline-credentials", _CREDENTIALS, volume, read_only=True)
        result = messages.Identity(
            hello=messages.Hello(
                version=messages.VERSION,
                job=self._owner.uid,
                role=self._slot[0],
                index=self._slot[1],
                incarnation=self._incarnation,
                token="",
            ),
            pod=messages.PodIdentity(
                hosts=list(installation.hosts),
                port=installation.port,
                authority_file=f"{_CREDENTIALS}/authority",
                token_file=f"{_CREDENTIALS}/{TOKEN_KEY}",
                interpreter=_INTERPRETER,
            ),
        )
        main["env"] += _variables({messages.IDENTITY_VARIABLE: json.dumps(result)})
        main["command"] = [*_SUPERVISOR, *main.get("command", [])]
        return self._finish({conventions.AUTHORITY: authority, conventions.CREDENTIAL: credential})

    def unwrapped(
        self,
        round_: int,
        rank: int,
        variables: Mapping[str, str],
        defaults: Mapping[str, str],
        *,
        gated: bool,
    ) -> Json:
        main = self._main
        if self._workdir:
            self._inject(bundle=False)
        if gated:
            self._add_gate()
        address, *rest = main["env"]
        own = [each for each in rest if each["name"] not in variables]
        unset = {k: v for k, v in defaults.items() if all(each["name"] != k for each in own)}
        main["env"] = [address, *_variables({**unset, **variables}), *own]
        # The kubelet then copies the end of the log into the pod's status, and masks nothing.
        if self._job.spec.monitor.rules or not secret_uses.has_secrets(main, self._spec):
            main.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
        return self._finish({conventions.ROUND: str(round_), conventions.RANK: str(rank)})

    def _finish(self, annotations: dict[str, str]) -> Json:
        self._metadata["annotations"] |= annotations
        return {"metadata": self._metadata, "spec": self._spec}

    def _build_metadata(self, written: Json, avoid: Sequence[str]) -> Json:
        owner, (role, index) = self._owner, self._slot
        name = conventions.pod_name(owner.name, owner.uid, role, index, self._incarnation)
        ours = owner.metadata(name)
        labels = {
            conventions.ROLE: role,
            conventions.INDEX: str(index),
            conventions.INCARNATION: str(self._incarnation),
            conventions.STANDING: "member",
        }
        notes = {conventions.MAIN_CONTAINER: self._main["name"]}
        notes |= {conventions.AVOIDS: ",".join(avoid)} if avoid else {}
        alias = self._role.known_as and self._role.known_as.finalizer
        notes |= {conventions.FINALIZER_ALIAS: alias} if alias else {}
        theirs = [each for each in written.get("finalizers", []) if each != alias]
        return ours | {
            "labels": written.get("labels", {})
            | labels_of(self._job, self._slot)
            | ours["labels"]
            | labels,
            "annotations": written.get("annotations", {}) | notes,
            "finalizers": [*theirs, *conventions.finalizers(notes)],
        }

    def _apply_role_fields(self, directory: str) -> None:
        main, role = self._main, self._role
        short = env_of(self._job, self._slot[0])
        env = [each for each in main.get("env", []) if each["name"] not in short]
        known = [*identity("", "", 0), *(each["name"] for each in env), *short]
        # The kubelet halves every `$$`, but in the short fields a shell's own must survive.
        dollars = re.compile(rf"\$\$(?!\((?:{'|'.join(map(re.escape, known))})\))")
        main["env"] = env + _variables({k: dollars.sub("$$$$", v) for k, v in short.items()})
        if role.command:
            main["command"] = [dollars.sub("$$$$", word) for word in role.command]
            main.pop("args", None)
        if role.image:
            main["image"] = role.image
        main.pop("workingDir", None)
        if posixpath.isabs(directory):
            main["workingDir"] = directory
        if self._workdir:
            main["workingDir"] = _WORKDIR
        for name, amount in role.resources.items():
            resources = main.setdefault("resources", {})
            resources.setdefault("requests", {})[name] = amount
            limit = resources.get("limits", {}).get(name)
            # Kubernetes requires an equal limit for each resource that it cannot overcommit.
            exact = name not in _SHARED_RESOURCES
            if exact or (limit is not None and parse_quantity(limit) < parse_quantity(amount)):
                resources.setdefault("limits", {})[name] = amount

    def _apply_job_fields(self) -> None:
        spec, main, owner = self._spec, self._main, self._owner
        spec["restartPolicy"] = "Never"
        grace = self._job.spec.run_policy.grace_period_seconds + int(OVERDUE_SECONDS)
        own_grace = spec.get("terminationGracePeriodSeconds", 0)
        spec["terminationGracePeriodSeconds"] = max(grace, own_grace)
        spec["hostname"], spec["subdomain"] = names.host(self._job, owner, self._slot)
        if spec.get("hostNetwork"):
            spec.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
        ours = identity(owner.name, *self._slot)
        for container in [*spec.get("initContainers", []), *spec["containers"]]:
            env = [each for each in container.get("env", []) if each["name"] not in ours]
            container["env"] = _variables(ours) + env
        address = {"fieldRef": {"fieldPath": "status.podIP"}}
        main["env"].insert(0, {"name": messages.ADDRESS_VARIABLE, "valueFrom": address})
        # A runtime gives 64 MiB, which one DataLoader batch can exceed.
        if not self._mounted() & {"/dev", "/dev/shm"} and not spec.get("hostIPC"):
            self._mount(main, "paceline-shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})

    def _mounted(self) -> set[str]:
        return {posixpath.normpath(m["mountPath"]) for m in self._main.get("volumeMounts", [])}

    def _mount_ssh_keys(self) -> None:
        """Mounts each key as a file. The image's other files and the directory's mode stay."""
        directory = self._framework.ssh_directory(self._job)
        paths = {name: f"{directory}/{name}" for name in _SSH_FILES}
        if not directory or self._mounted() & {directory, *paths.values()}:
            return
        # The files belong to root. ssh requires mode 0600 only of a key that its own user owns.
        contexts = self._spec.get("securityContext", {}) | self._main.get("securityContext", {})
        is_root = contexts.get("runAsUser", 0 if directory.startswith("/root/") else None) == 0
        keys = {
            "secretName": _ssh_secret_name(self._owner),
            "defaultMode": 0o600 if is_root else 0o644,
        }
        for name, path in paths.items():
            self._mount(self._main, "paceline-ssh", path, {"secret": keys}, read_only=True)
            self._main["volumeMounts"][-1]["subPath"] = name

    def _avoid(self, nodes: Sequence[str]) -> None:
        """Keeps the pod off bad or lost nodes, which Kubernetes notices only after a minute."""
        if not nodes or "nodeName" in self._spec:
            return
        affinity = self._spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        required = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
        required["nodeSelectorTerms"] = required.get("nodeSelectorTerms") or [{}]
        for term in required["nodeSelectorTerms"]:
            term.setdefault("matchFields", []).extend(
                {"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes
            )

    def _mount(
        self, container: Json, name: str, path: str, volume: Json, *, read_only: bool = False
    ) -> None:
        volumes = self._spec.setdefault("volumes", [])
        if (named := {"name": name} | volume) not in volumes:
            volumes.append(named)
        mount = {"name": name, "mountPath": path, "readOnly": read_only}
        container.setdefault("volumeMounts", []).append(mount)

    def _inject(self, *, bundle: bool) -> None:
        """Adds the init container that brings the supervisor, the shipped code, or both."""
        spec, module = self._spec, "paceline.installation.inject"
        injector = self._own_container(INJECTOR, "-m", module, _BUNDLE if bundle else "-")
        if bundle:
            self._mount(injector, "paceline", _BUNDLE, {"emptyDir": {}})
            self._mount(self._main, "paceline", _BUNDLE, {"emptyDir": {}}, read_only=True)
        if self._workdir:
            injector["command"] += [f"{_ARCHIVE}/{conventions.ARCHIVE_KEY}", _WORKDIR]
            archive = {"secret": {"secretName": self._workdir}}
            self._mount(injector, "paceline-archive", _ARCHIVE, archive, read_only=True)
            for container in [injector, *spec.get("initContainers", []), *spec["containers"]]:
                self._mount(container, "paceline-workdir", _WORKDIR, {"emptyDir": {}})
        spec["initContainers"] = [injector, *spec.get("initContainers", [])]

    def _add_gate(self) -> None:
        """Adds an init container that waits for the whole group, as a supervisor would."""
        gate = self._own_container(conventions.GATE_CONTAINER, "-S", "-c", _WAIT_AT_GATE)
        self._mount(gate, "paceline-gate", _GATE, _as_file(conventions.GATE, "open"))
        self._spec.setdefault("initContainers", []).append(gate)

    def _own_container(self, name: str, *arguments: str) -> Json:
        for secret in ({"name": each} for each in self._installation.pull_secrets):
            if secret not in self._spec.setdefault("imagePullSecrets", []):
                self._spec["imagePullSecrets"].append(secret)
        security: Json = {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        if self._spec.get("securityContext", {}).get("runAsUser") == 0:
            security["runAsUser"] = 65532
        # With the main container's resources, the pod's requests and its QoS class stay the same.
        resources = {
            kind: {each: amounts[each] for each in _SHARED_RESOURCES if each in amounts}
            for kind, amounts in self._main.get("resources", {}).items()
            if kind in ("requests", "limits")
        }
        return {
            "name": name,
            "image": self._installation.image,
            "imagePullPolicy": self._installation.pull_policy,
            "command": ["python3", *arguments],
            "resources": resources,
            "securityContext": security,
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
