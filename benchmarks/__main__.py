"""Times every op and model beside its peers, and prints one table."""

import argparse
import os
import sys

# glibc gives large blocks back to Linux, so a peer with large temporaries would pay page faults on
# every call. A tuned deployment keeps them, and so do these settings, which are read at start-up.
KEEP_PAGES = {
    "MALLOC_MMAP_THRESHOLD_": "4000000000",
    "MALLOC_TRIM_THRESHOLD_": "16000000000",
    "MALLOC_TOP_PAD_": "268435456",
}
# Each library reads its own as it loads. ONNX Runtime has none.
AVX2 = {
    "JAXOPS_CPU_VARIANT": "avx2",
    "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("words", nargs="*", metavar="WORD", help="only the rows whose label holds one")
parser.add_argument("--avx2", action="store_true", help="hold jaxops and its peers to AVX2")
parser.add_argument("--growth", action="store_true", help="also time ten times the work")
parser.add_argument("--rehearse", action="store_true", help="only check that the peers agree")
given = parser.parse_args()
if not KEEP_PAGES.keys() <= os.environ.keys():
    os.execve(sys.executable, sys.orig_argv, KEEP_PAGES | dict(os.environ))
os.environ.update(AVX2 if given.avx2 else {})

from benchmarks import deformable, detection, naf, ops, sam2, sampling, table, tracking, windows  # noqa: E402

families = sam2, tracking, detection, windows, deformable, naf, sampling, ops
work = {label: make for family in families for label, make in family.WORK.items()}
if given.words:
    work = {label: work[label] for label in work if any(word in label for word in given.words)}
elif given.rehearse:  # Each family's last row is quick, and needs no peer beyond the extra `peers`.
    work = dict([*family.WORK.items()][-1] for family in families) | ops.WORK
if not work:
    parser.error("no row's label holds any of these words")
if given.rehearse:
    table.rehearse(work)
else:
    table.print_table(work, with_growth=given.growth)
