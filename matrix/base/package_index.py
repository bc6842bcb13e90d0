"""A private package index and its certificate. They are variables, as a URL may hold a token."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from narrowbench.matrix.base.errors import UsageError

URL_VARIABLE, CERTIFICATE_VARIABLE = "NARROWBENCH_INDEX_URL", "NARROWBENCH_INDEX_CERT"


@dataclass(frozen=True)
class Index:
    url: str | None
    certificate: Path | None

    @property
    def is_private(self) -> bool:
        return bool(self.url or self.certificate)

    def variables(self) -> dict[str, str]:
        """Give the variables that point uv and pip on this machine at the index."""
        given = {
            "UV_DEFAULT_INDEX": self.url,
            "PIP_INDEX_URL": self.url,
            "SSL_CERT_FILE": self.certificate,
            "PIP_CERT": self.certificate,
        }
        return {name: str(value) for name, value in given.items() if value}


def package_index() -> Index:
    url, name = os.environ.get(URL_VARIABLE, "").strip(), os.environ.get(CERTIFICATE_VARIABLE)
    if url and not re.fullmatch(r"https?://\S+", url):
        raise UsageError(f"{URL_VARIABLE} must be one http:// or https:// URL")
    certificate = Path(name).expanduser().absolute() if name else None
    if certificate and not (certificate.is_file() and b"-----BEGIN" in certificate.read_bytes()):
        raise UsageError(f"{CERTIFICATE_VARIABLE} names {certificate}, which is not a PEM file")
    return Index(url or None, certificate)
