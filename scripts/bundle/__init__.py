"""Copies the running environment, its interpreter included, to a folder that works anywhere.

scripts/package.sh runs this. The result has a checkout's shape, run.sh beside .venvs/ENGINE/, but
that environment is a whole Python installation, which finds its library from its own location.
"""


class BundleError(Exception):
    """The package cannot be built, or failed its check."""
