"""Generates temporary TLS certificates with openssl."""

from dataclasses import dataclass
from pathlib import Path

from common.process import run_program


@dataclass
class Certificates:
    """A CA certificate, and one certificate signed by that CA which both the server and its clients use."""

    ca_certificate: Path
    certificate: Path
    key: Path

    def get_server_settings(self, port: int) -> dict[str, object]:
        files = {"tls-ca-cert-file": self.ca_certificate, "tls-cert-file": self.certificate, "tls-key-file": self.key}
        return {"port": 0, "tls-port": port} | {name: str(path) for name, path in files.items()}

    def get_client_flags(self) -> list[str]:
        """Returns flags that redis-cli, redis-benchmark and memtier_benchmark all accept."""
        return ["--tls", "--cacert", str(self.ca_certificate), "--cert", str(self.certificate), "--key", str(self.key)]


def generate_certificates(directory: Path) -> Certificates:
    ca_certificate, ca_key = directory / "ca.pem", directory / "ca.key"
    certificate, key = directory / "leaf.pem", directory / "leaf.key"
    command = "openssl req -x509 -days 1 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    run_program(*command.split(), "-subj", "/CN=authority", "-keyout", ca_key, "-out", ca_certificate)
    signing_flags = ["-CA", ca_certificate, "-CAkey", ca_key, "-addext", "basicConstraints=CA:FALSE"]
    run_program(*command.split(), "-subj", "/CN=localhost", "-keyout", key, "-out", certificate, *signing_flags)
    return Certificates(ca_certificate, certificate, key)
