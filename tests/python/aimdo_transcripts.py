"""Plays `aimdo_scripts` on vramp's `comfy_aimdo` and on the original."""

import importlib.metadata
import os
import sys

import pytest
import support
from transcripts import Transcript, explain

SEEDS = int(os.environ.get("VRAMP_TEST_SEEDS", 20))
PROGRAM = [sys.executable, "-m", "aimdo_scripts", *range(SEEDS)]


def original_folder():
    try:
        return importlib.metadata.distribution("comfy-aimdo").locate_file("")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("comfy-aimdo is not installed")


def transcript(finished):
    assert finished.returncode == 0, finished.stdout[-2000:] + finished.stderr
    return Transcript(finished.stdout.splitlines(), "", [])


def check_against_the_original(launcher, **driver):
    path = os.pathsep.join([*support.IMPORT_PATH, str(original_folder())])
    original = transcript(support.run(*PROGRAM, PYTHONPATH=path, **driver))
    ours = transcript(support.run(*launcher, *PROGRAM, PYTHONPATH=path))
    if report := explain(original, ours):
        pytest.fail(report, pytrace=False)
    assert len(ours.lines) > 200 * SEEDS
