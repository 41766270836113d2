"""Makes keys and certificates. Importing this module is slow, so it is left until it is needed."""

import hashlib
import ipaddress
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.serialization import pkcs12
from cryptography.x509.oid import ExtendedKeyUsageOID as Usage
from cryptography.x509.oid import NameOID

from waypost.model import trust
from waypost.model.errors import invalid, quote
from waypost.wire import certificates
from waypost.wire.files import bad_file, read_file

_DER, _PUBLIC = pem.Encoding.DER, pem.PublicFormat.SubjectPublicKeyInfo


class Signer(NamedTuple):
    name: x509.Name
    identifier: bytes
    key: Any

    @classmethod
    def own(cls, name: x509.Name, key: Any) -> "Signer":
        return cls(name, x509.SubjectKeyIdentifier.from_public_key(key.public_key()).digest, key)

    @classmethod
    def load(cls, cert: Path, key: Path) -> "Signer":
        """The first CA in a file, if what it signs would be accepted."""
        block = certificates.certificates_in(cert, read_file(cert))[0]
        if why := certificates.ca_flaw(block, early=timedelta(days=1)):
            raise bad_file(f"The CA in {cert} {why}.")
        authority = certificates.parse(cert, block)
        try:
            name, extensions = authority.subject, authority.extensions
            identifier = x509.SubjectKeyIdentifier.from_public_key(authority.public_key()).digest
        except certificates.UNPARSED as error:
            raise bad_file(f"{cert} holds a malformed certificate ({error}).") from None
        for extension in extensions:
            if isinstance(extension.value, x509.BasicConstraints) and not extension.value.ca:
                raise bad_file(f"The certificate in {cert} is not a CA's, and cannot sign others.")
            # A CA that was made elsewhere may have chosen its identifier in another way.
            if isinstance(extension.value, x509.SubjectKeyIdentifier):
                identifier = extension.value.digest
        return cls(name, identifier, certificates.key_of(authority, cert, key))


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def key_in_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())


def key_from_pem(content: bytes) -> Any:
    return pem.load_pem_private_key(content, None)


def public_der(holder: Any) -> bytes:
    """The public key of a certificate or of a private key."""
    return bytes(holder.public_key().public_bytes(_DER, _PUBLIC))


def public_key_from(der: bytes) -> ec.EllipticCurvePublicKey:
    try:
        key = pem.load_der_public_key(der)
    except certificates.UNPARSED:
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != ec.SECP256R1.name:
        raise invalid("The public key is not a P-256 key in DER.")
    return key


def fingerprint(certificate: x509.Certificate) -> bytes:
    """Of its key, so it stays the same when a CA's certificate is only extended."""
    return hashlib.sha256(public_der(certificate)).digest()


def subject_of(name: str, groups: Sequence[str] = ()) -> x509.Name:
    return x509.Name(
        [x509.NameAttribute(NameOID.ORGANIZATION_NAME, each) for each in dict.fromkeys(groups)]
        + [x509.NameAttribute(NameOID.COMMON_NAME, name)]
    )


def sign(
    subject: x509.Name,
    public_key: Any,
    signer: Signer,
    life: timedelta,
    hosts: Sequence[str] = (),
    *,
    is_ca: bool = False,
    only_for_group: str = "",
    issued: datetime | None = None,
) -> bytes:
    """Gives a certificate in PEM. With `only_for_group`, a CA's can sign for no other group."""
    now = trust.now()
    serial = trust.serial_number(issued or now)
    # Signatures only, and for a CA those on certificates and revocation lists too.
    usage = x509.KeyUsage(True, False, False, False, False, is_ca, is_ca, False, False)
    builder = (
        x509.CertificateBuilder(signer.name, subject, public_key, serial)
        # A day back, for machines whose clocks are behind.
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + life)
        .add_extension(x509.BasicConstraints(is_ca, 0 if only_for_group else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), False)
        .add_extension(x509.AuthorityKeyIdentifier(signer.identifier, None, None), False)
    )
    if only_for_group:
        builder = builder.add_extension(_only_for(only_for_group), critical=True)
    if not is_ca:
        usages = [Usage.CLIENT_AUTH, *([Usage.SERVER_AUTH] if hosts else [])]
        builder = builder.add_extension(x509.ExtendedKeyUsage(usages), critical=False)
    if hosts:
        names = x509.SubjectAlternativeName(dict.fromkeys(map(_alternative, hosts)))
        builder = builder.add_extension(names, critical=False)
    digest = None if isinstance(signer.key, ed25519.Ed25519PrivateKey) else hashes.SHA256()
    return builder.sign(signer.key, digest).public_bytes(pem.Encoding.PEM)


def name_if_only_for(group: str, content: bytes) -> str:
    """The name in a PEM file, if that is one certificate, which can sign for no other group."""
    with suppress(*certificates.UNPARSED, x509.ExtensionNotFound):
        (certificate,) = x509.load_pem_x509_certificates(content)
        constraints = certificate.extensions.get_extension_for_class(x509.NameConstraints).value
        if (
            constraints == _only_for(group)
            and certificate.public_bytes(pem.Encoding.PEM) == content
        ):
            (name,) = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
            return str(name.value)
    return ""


def _only_for(group: str) -> x509.NameConstraints:
    name = x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, group)])
    return x509.NameConstraints([x509.DirectoryName(name)], None)


def _alternative(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip(" []")))
    except ValueError:
        if not re.fullmatch(r"[!-9;-~]+", host.strip()):
            raise invalid(f"{quote(host)} is not a DNS name or an address.") from None
        return x509.DNSName(host.strip())


def in_pkcs12(key: bytes, chain: bytes) -> bytes:
    """Older Windows and Mono need a password, and these old ciphers. Neither is a protection."""
    own, *others = x509.load_pem_x509_certificates(chain)
    private = key_from_pem(key)
    cipher = pkcs12.PBES.PBESv1SHA1And3KeyTripleDESCBC
    builder = pem.PrivateFormat.PKCS12.encryption_builder().key_cert_algorithm(cipher)
    wrapping = builder.hmac_hash(hashes.SHA1()).build(b"waypost")
    return pkcs12.serialize_key_and_certificates(None, private, own, others, wrapping)
