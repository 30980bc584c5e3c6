"""The build hook that puts the native programs into wheels and editable installs."""

import runpy
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        native = runpy.run_path(str(Path(__file__).with_name("build.py")))
        compiler = native["find_compiler"]()
        if compiler is None:
            self.app.display_warning("No C compiler for Linux: this install cannot run a node.")
            return
        try:
            binaries = [native["build"](compiler, program) for program in native["PROGRAMS"]]
        except subprocess.CalledProcessError:  # as without a static C library; a client needs none
            self.app.display_warning("The C did not compile: this install cannot run a node.")
            return
        if version == "editable":
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform}"
        for binary in binaries:
            build_data["force_include"][str(binary)] = f"dsec_nodes/bin/{binary.name}"
