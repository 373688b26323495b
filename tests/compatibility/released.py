"""Where to find what the releases left: their commits, and samples of what they wrote."""

from pathlib import Path

COMMIT = "17176a4"
"""The latest release, 0.2.0."""
SAMPLES = Path(__file__).with_name("samples")
"""They are never rewritten. A folder that is named after a release was written by a build of that release's commit."""
