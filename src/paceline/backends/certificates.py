"""Makes the certificates that supervisors need. They have no library to make their own."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_CLOCK_SKEW = timedelta(days=1)
Pair = tuple[x509.Certificate, ec.EllipticCurvePrivateKey]


def issue(name: str, life: timedelta, issuer: Pair | None) -> Pair:
    """Returns a new certificate with its key. Without an issuer, it is an authority."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    builder = x509.CertificateBuilder(
        issuer_name=issuer[0].subject if issuer else subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _CLOCK_SKEW,
        not_valid_after=now + life,
    ).add_extension(x509.BasicConstraints(ca=not issuer, path_length=None), critical=True)
    if issuer:
        builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), False)
    return builder.sign(issuer[1] if issuer else key, hashes.SHA256()), key


def encode(pair: Pair) -> dict[str, bytes]:
    pem = serialization.Encoding.PEM
    key = pair[1].private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return {"tls.crt": pair[0].public_bytes(pem), "tls.key": key}


def relay_certificate() -> str:
    """Returns a certificate and key for one host. A launcher checks only its fingerprint."""
    return b"".join(encode(issue("relay.paceline", timedelta(days=3650), None)).values()).decode()
