"""Builds the C library into the package. That needs Go, a C compiler and the rest of the repository."""

import os
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "src/residency/libresidency.so"


class BuildLibrary(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        command = ["go", "build", "-buildmode=c-shared", "-buildvcs=false", "-ldflags=-s -w", "-o", root / LIBRARY, "./capi"]
        subprocess.run(command, cwd=root.parent, env=os.environ | {"CGO_ENABLED": "1"}, check=True)
        build_data["artifacts"].append(LIBRARY)
        build_data["pure_python"] = False
        # The library does not link against Python, so one wheel serves every version.
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
