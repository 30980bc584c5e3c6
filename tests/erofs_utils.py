"""Puts Debian's erofs-utils into the virtual environment, for a host whose own are before 1.5.

Only the tests use them, to check our layers against another implementation.
"""

import shutil
import sysconfig
import tempfile
from pathlib import Path

from dsec_layers import debian

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        package = debian.unpack_package("erofs-utils", debian.SUITE, Path(scratch))
        for program in package.glob("usr/bin/*.erofs"):
            shutil.copy(program, sysconfig.get_path("scripts"))
