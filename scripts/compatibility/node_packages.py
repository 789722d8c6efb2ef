"""Installs the programs in applications/ and their npm dependencies outside the source tree."""

import shutil
from pathlib import Path

from common.binaries import REPOSITORY_ROOT
from common.process import run_program

APPLICATIONS_DIRECTORY = REPOSITORY_ROOT / "target/applications"


def install_node_packages() -> None:
    """Copies applications/ to `APPLICATIONS_DIRECTORY`, and runs `npm ci` there."""
    shutil.copytree(Path(__file__).with_name("applications"), APPLICATIONS_DIRECTORY, dirs_exist_ok=True)
    flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline"]
    run_program("npm", "ci", "--prefix", APPLICATIONS_DIRECTORY, *flags, timeout=None)
