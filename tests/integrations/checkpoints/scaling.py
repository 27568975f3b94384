"""Measures one rank's time and memory while it loads a checkpoint, at some number of experts and at ten times that.

    python tests/integrations/checkpoints/scaling.py FOLDER

The model has 2 layers of 1024 × 512 experts, in files of 64 MB, and the rank is the first of two. It exits with 1 if
the time grows more than tenfold, or if the memory exceeds the rank's share and one file.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from support.load_costs import FILE_BYTES, costs, write_checkpoint


def main(root):
    passed = True
    for layout in ("bfloat16", "int4"):
        seconds = []
        for experts in (40, 400):
            if not (folder := root / f"{layout}-{experts}").exists():
                write_checkpoint(folder, layout, experts, hidden=1024, inner=512, file_bytes=FILE_BYTES)
            found = min((costs(folder) for _ in range(3)), key=lambda one: one.seconds)
            sizes = ", ".join(
                f"{name} {getattr(found, name) / 2**20:.0f} MiB" for name in ("share", "read", "peak")
            )
            print(f"{layout}, {experts} experts: {found.seconds:.2f} s, {sizes}", flush=True)
            seconds.append(found.seconds)
            passed &= found.peak <= found.share + FILE_BYTES
        passed &= seconds[1] <= 10 * seconds[0]
    return passed


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1])))
