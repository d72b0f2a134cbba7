"""An SFTP server on the loopback interface, for one folder."""

import os
import socket
import threading
from contextlib import suppress

import paramiko
from paramiko import SFTP_OK, SFTPAttributes, SFTPHandle, SFTPServer


def answering(method):
    def answer(self, path, *arguments):
        self.answers.wait()
        try:
            result = method(self, self.root / path.lstrip("/"), *arguments)
        except OSError as error:
            return SFTPServer.convert_errno(error.errno)
        return SFTP_OK if result is None else result

    return answer


class Files(paramiko.SFTPServerInterface):
    def __init__(self, server, root, answers):
        self.root, self.answers = root, answers

    @answering
    def list_folder(self, path):
        return [SFTPAttributes.from_stat(entry.stat(), entry.name) for entry in path.iterdir()]

    @answering
    def stat(self, path):
        return SFTPAttributes.from_stat(path.stat())

    @answering
    def open(self, path, flags, attr):
        handle = SFTPHandle(flags)
        file = path.open("wb" if flags & os.O_WRONLY else "rb", buffering=0)
        handle.readfile = handle.writefile = file
        handle.stat = lambda: SFTPAttributes.from_stat(os.fstat(file.fileno()))
        return handle

    @answering
    def mkdir(self, path, attr):
        path.mkdir()

    @answering
    def remove(self, path):
        path.unlink()

    @answering
    def posix_rename(self, path, target):
        path.replace(self.root / target.lstrip("/"))

    lstat = stat


class Login(paramiko.ServerInterface):
    def __init__(self, passwords):
        self.passwords = passwords

    def check_auth_password(self, username, password):
        self.passwords.append(password)
        return paramiko.AUTH_SUCCESSFUL

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED


class Sftp:
    def __init__(self, root):
        self.root, self.is_up, self._transports = root, True, []
        self.passwords, self.answers = [], threading.Event()
        self.answers.set()
        self._key = paramiko.ECDSAKey.generate()
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"sftp://test:test@127.0.0.1:{self._socket.getsockname()[1]}"
        threading.Thread(target=self._serve, daemon=True).start()

    def known_to(self, home, key=None):
        """The environment of a user who has accepted its host key, and has no key of their own."""
        key, port = key or self._key, self._socket.getsockname()[1]
        name = paramiko.HostKeys.hash_host(f"[127.0.0.1]:{port}")
        lines = ["@cert-authority * ssh-rsa AAAA"]
        for host, one in (("[127.0.0.*]:*", paramiko.ECDSAKey.generate()), (name, key)):
            lines.append(f"{host}  {one.get_name()} {one.get_base64()}")  # an earlier key, too
        (home / ".ssh").mkdir(exist_ok=True)
        (home / ".ssh/known_hosts").write_text("\n".join(lines))
        return {"HOME": str(home), "SSH_AUTH_SOCK": ""}

    def go_down(self):
        self.is_up = False
        for transport in self._transports:
            transport.close()

    def close(self):
        self.answers.set()
        self.go_down()
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _serve(self):
        with suppress(OSError):
            while connection := self._socket.accept()[0]:
                if not self.is_up:
                    connection.close()
                    continue
                self._transports.append(transport := paramiko.Transport(connection))
                transport.add_server_key(self._key)
                transport.set_subsystem_handler("sftp", SFTPServer, Files, self.root, self.answers)
                transport.start_server(threading.Event(), Login(self.passwords))
