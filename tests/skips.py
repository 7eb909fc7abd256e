"""The reasons for which a test may skip. With ENGINEBAY_TEST_STRICT set, as in CI, others fail."""

import os
import re

import pytest

EXPECTED = (
    # What is not shipped with the project; CONTRIBUTING.md says where each comes from.
    r"LOCALAI_\w+ is not set",
    r"needs a checkout of LocalAI",
    r"got empty parameter set for \(name\)",  # Real templates, with no ENGINEBAY_TEST_TEMPLATES.
    # What the machine may lack. .ci/run installs the emulators where it may, or else fails.
    r"needs AVX-512.*",
    r"needs aarch64-linux-gnu-gcc and qemu-user",
    r"this machine has an AMD GPU",
    r"needs openssl to make a certificate",
    r"needs a network namespace that has only loopback.*",
    # What an engine, or its CPU build for tests, cannot do.
    r"trtllm (is not installed|does not support .*)",
    r"speculation needs SGLang's compiled kernels",
    r"only the embedded engine serves encoder-decoder models",
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_unexpected((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_unexpected((yield))


def fail_if_unexpected(report):
    is_strict = bool(os.environ.get("ENGINEBAY_TEST_STRICT"))
    if is_strict and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not any(re.fullmatch(pattern, reason) for pattern in EXPECTED):
            report.outcome = "failed"
            report.longrepr = f"skipped for a reason that tests/skips.py does not list: {reason}"
    return report
