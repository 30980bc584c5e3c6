"""A program in the jailer's place. It enters the chroot and serves the API, but runs no guest.

The file that it is told to execute holds its settings. It refuses what Firecracker's OpenAPI file
does not allow in the version that it plays, and prints each request that it takes.
"""

import json
import os
import socketserver
import sys
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

# The fields of each request that dsec sends, with "?" after those that may be left out.
IN_1_12 = {
    "PUT /machine-config": {"vcpu_count": int, "mem_size_mib": int},
    "PUT /boot-source": {"kernel_image_path": Path, "initrd_path?": Path, "boot_args?": str},
    "PUT /drives/": {
        "drive_id": str,
        "is_root_device": bool,
        "is_read_only": bool,
        "path_on_host": Path,
    },
    "PUT /network-interfaces/": {"iface_id": str, "host_dev_name": str, "guest_mac?": str},
    "PUT /vsock": {"guest_cid": int, "uds_path": str},
    "PUT /balloon": {"amount_mib": int, "deflate_on_oom": bool},
    "PATCH /balloon": {"amount_mib": int},
    "PUT /entropy": {},
    "PUT /actions": {"action_type": str},
    "PATCH /vm": {"state": str},
    "PUT /snapshot/create": {"snapshot_path": Path, "mem_file_path": Path},
}
IN_1_14 = IN_1_12 | {
    "PUT /pmem/": {"id": str, "path_on_host": Path, "root_device?": bool, "read_only?": bool},
    "PUT /balloon": IN_1_12["PUT /balloon"] | {"free_page_reporting?": bool},
}
vm = {"state": "Running", "saved": False, "deaf": False}


def fault(spec, method, path, body):
    resource, slash, name = path[1:].partition("/")
    if fields := spec.get(f"{method} {path}"):
        name = ""
    else:
        fields = spec.get(f"{method} /{resource}{slash}")
    if fields is None:
        return f"no such request: {method} {path}"
    if name and name != next(value for key, value in body.items() if key.endswith("id")):
        return "the path and the body have different ids"
    if absent := [field for field in fields if not field.endswith("?") and field not in body]:
        return f"missing fields: {absent}"
    for field, value in body.items():
        kind = fields.get(field) or fields.get(f"{field}?")
        if not (os.access(value, os.R_OK) if kind is Path else type(value) is kind):
            return f"bad field: {field}"
    return None


class Api(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"firecracker_version": settings["version"], "state": vm["state"]})

    def do_PUT(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        spec = IN_1_14 if settings["has_pmem"] else IN_1_12
        if why := fault(spec, self.command, self.path, body):
            return self.answer(400, {"fault_message": why})
        print(json.dumps([f"{self.command} {self.path}", body]), flush=True)
        if self.path == "/vm":
            if body["state"] == "Resumed" and settings["version"] in ("1.16.0", "1.16.1"):
                vm["deaf"] |= not vm["saved"]  # as Firecracker's changelog describes its bug
            vm.update(state="Paused" if body["state"] == "Paused" else "Running", saved=False)
        vm["saved"] |= self.path == "/snapshot/create"
        if self.path == "/vsock":
            guest = socketserver.UnixStreamServer(body["uds_path"], Guest)
            if settings["boots"]:
                threading.Thread(target=guest.serve_forever).start()
            self.server.guest = guest
        return self.answer(204)

    do_PATCH = do_PUT

    def answer(self, status, body=None):
        content = json.dumps(body).encode() if body else b""
        head = b"HTTP/1.1 %d \r\nContent-Length: %d\r\n\r\n" % (status, len(content))
        self.wfile.write(head + content)


class Guest(socketserver.StreamRequestHandler):
    def handle(self):
        if self.rfile.readline() == b"CONNECT 1\n" and not vm["deaf"]:
            self.wfile.write(b"OK 1073741824\nhello")


if __name__ == "__main__":

    def option(name):
        return sys.argv[sys.argv.index(name) + 1]

    program = Path(option("--exec-file"))
    settings = json.loads(program.read_text())
    os.chdir(Path(option("--chroot-base-dir"), program.name, option("--id"), "root"))
    os.chroot(".")
    os.chown("/", int(option("--uid")), int(option("--gid")))
    os.setuid(int(option("--uid")))
    socketserver.UnixStreamServer(option("--api-sock"), Api).serve_forever()
