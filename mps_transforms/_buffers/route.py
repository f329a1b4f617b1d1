"""The name under which a pickled ready buffer of format version 1 holds its `SamplePath`."""

from .sample_path import SamplePath as Route  # noqa: F401
