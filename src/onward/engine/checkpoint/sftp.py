"""SFTP that talks only to the hosts in known_hosts. fsspec's own accepts any host key."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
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
        port = self.ssh_kwargs.get("port", 22)
        name = self.host if port == 22 else f"[{self.host}]:{port}"
        self._login = shlex.join(["ssh", "-p", str(port), self.host])
        keys = list(_known_keys(name))
        try:
            self._open_with(name, keys[:1])
        except paramiko.BadHostKeyException as error:
            if error.key not in keys:
                raise UserError(
                    f"The host key of {name} is not in known_hosts: {error.key.fingerprint}.",
                    "Another machine may be posing as it. If its administrator confirms that key, "
                    f"run `ssh-keygen -R {shlex.quote(name)}`, then `{self._login}`.",
                ) from None
            self._open_with(name, [error.key])  # paramiko compares with one key of each type

    def _open_with(self, name: str, keys: list[paramiko.PKey]) -> None:
        self.client = paramiko.SSHClient()
        self.client.set_missing_host_key_policy(self)
        for key in keys:
            self.client.get_host_keys().add(name, key.get_name(), key)
        try:
            self.client.connect(self.host, **self.ssh_kwargs)
            self.ftp = self.client.open_sftp()
        except Exception:
            self.client.close()
            raise

    def missing_host_key(self, client: object, hostname: str, key: paramiko.PKey) -> None:
        raise UserError(
            f"{hostname} is not in ~/.ssh/known_hosts, so nothing was sent to it. Its host key is "
            f"{key.fingerprint}.",
            f"Run `{self._login}` once on this machine, and accept the key if it is the server's.",
        )


def _known_keys(name: str) -> Iterator[paramiko.PKey]:
    """paramiko's own loader knows no wildcards, and gives up at a line such as @cert-authority."""

    def matches(pattern: str) -> bool:
        if pattern.startswith("|1|"):
            return paramiko.HostKeys.hash_host(name, pattern) == pattern
        return fnmatchcase(name, pattern.replace("[", "[[]"))

    for file in filter(Path.is_file, (Path(place).expanduser() for place in KNOWN_HOSTS)):
        for words in map(str.split, file.read_text(errors="replace").splitlines()):
            with suppress(InvalidHostKey, paramiko.SSHException, ValueError, AssertionError):
                patterns = words[0].split(",") if words else []
                is_excepted = any(matches(one[1:]) for one in patterns if one.startswith("!"))
                if any(map(matches, patterns)) and not is_excepted:
                    entry = HostKeyEntry.from_line(" ".join(words))
                    yield from [entry.key] if entry else []
