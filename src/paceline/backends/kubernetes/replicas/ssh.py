"""A job's own ssh keys, for workers whose manifest starts an sshd."""

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from paceline.backends.kubernetes.job_object import Owner
from paceline.backends.kubernetes.replicas.pod_spec import ssh_secret_name
from paceline.json_types import Json


def secret(owner: Owner) -> Json:
    """Returns a Secret with a new key. Images expect the name id_rsa, whatever the key's type."""
    key, text = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding
    private = key.private_bytes(
        text.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    public = key.public_key().public_bytes(text.OpenSSH, serialization.PublicFormat.OpenSSH)
    line = public.decode() + "\n"
    return {
        "metadata": owner.metadata(ssh_secret_name(owner)),
        "immutable": True,
        "stringData": {"id_rsa": private.decode(), "id_rsa.pub": line, "authorized_keys": line},
    }
