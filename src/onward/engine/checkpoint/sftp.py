"""SFTP that talks only to the hosts in known_hosts. fsspec's own accepts any host key."""

import shlex
from contextlib import suppress
from pathlib import Path

import fsspec
import paramiko
from fsspec.implementations.sftp import SFTPFileSystem
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

from onward.engine.errors import UserError

KNOWN_HOSTS = ("/etc/ssh/ssh_known_hosts", "~/.ssh/known_hosts")


def check_host_keys() -> None:
    for protocol in SFTPFileSystem.protocol:
        fsspec.register_implementation(protocol, KnownHostsSFTP, clobber=True)


class KnownHostsSFTP(SFTPFileSystem, paramiko.MissingHostKeyPolicy):
    def _connect(self) -> None:
        self.client = paramiko.SSHClient()
        self.client.set_missing_host_key_policy(self)
        for file in filter(Path.is_file, (Path(name).expanduser() for name in KNOWN_HOSTS)):
            for line in file.read_text(errors="replace").splitlines():
                # paramiko's own loader gives up at a line that it cannot read, as @cert-authority.
                with suppress(InvalidHostKey, paramiko.SSHException):
                    entry = None if line.startswith(("#", "@")) else HostKeyEntry.from_line(line)
                    if entry:
                        for name in entry.hostnames:
                            self.client.get_host_keys().add(name, entry.key.get_name(), entry.key)
        try:
            self.client.connect(self.host, **self.ssh_kwargs)
            self.ftp = self.client.open_sftp()
        except paramiko.BadHostKeyException as error:
            port = self.ssh_kwargs.get("port", 22)
            name = self.host if port == 22 else f"[{self.host}]:{port}"
            raise UserError(
                f"The host key of {name} is not the one in known_hosts: {error.key.fingerprint}.",
                "Another machine may be posing as it. If its administrator confirms that key, "
                f"run `ssh-keygen -R {shlex.quote(name)}`, then `{self._login}`, and accept it.",
            ) from None
        finally:
            if not hasattr(self, "ftp"):
                self.client.close()

    def missing_host_key(self, client: object, hostname: str, key: paramiko.PKey) -> None:
        raise UserError(
            f"{hostname} is not in ~/.ssh/known_hosts, so nothing was sent to it. Its host key is "
            f"{key.fingerprint}.",
            f"Run `{self._login}` once on this machine, and accept the key if it is the server's.",
        )

    @property
    def _login(self) -> str:
        return shlex.join(["ssh", "-p", str(self.ssh_kwargs.get("port", 22)), self.host])
