"""Prepares your model for Flax, shows what changed, and proves that it can be undone.

python examples/round_trip.py MODEL     on a file, a folder or hf:owner/name
"""

import argparse
import filecmp
import sys
import tempfile
from pathlib import Path

from demo import run

import restride
from restride.formats.locate import locate


def prove_restored(source: Path, folder: Path) -> str:
    restored = folder / "restored.safetensors"
    if source.is_file() and filecmp.cmp(source, restored, shallow=False):
        return "The restored file equals the source, byte for byte."
    # Any other format comes back as a safetensors file, so compare the tensors' digests.
    before, after = (restride.prepare(path, folder / "plain.safetensors").tensors for path in (source, restored))
    if list(before) != list(after):
        sys.exit("The restored tensors differ from the source's.")
    return f"All {len(after)} restored tensors have the source's names, shapes, dtypes and bytes."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        source = locate(model).absolute()
        run(folder, "prepare", str(source), "flax.safetensors", "--preset", "flax")
        run(folder, "inspect", "flax.safetensors")
        run(folder, "verify", "flax.safetensors")
        run(folder, "restore", "flax.safetensors", "restored.safetensors")
        print(f"\n{prove_restored(source, folder)}")


if __name__ == "__main__":
    try:
        main()
    except restride.Error as error:
        sys.exit(error.message)
