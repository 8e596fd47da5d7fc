"""Parses the command line, and turns every failure into one line."""

import argparse
import logging
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax

from jaxops.cli import _detect, _info, _segment, _train_naf, _upsample, _verify
from jaxops.cli._track.arguments import declare as declare_track
from jaxops.cli._track.run import track


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see `{self.prog} --help`)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxops", description="Fused vision kernels for JAX.", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, declare, run in (
        ("demo", _segment.declare_demo, _segment.demo),
        ("detect", _detect.declare_detect, _detect.detect),
        ("segment", _segment.declare_segment, _segment.segment),
        ("track", declare_track, track),
        ("upsample", _upsample.declare_upsample, _upsample.upsample),
        ("train-naf", _train_naf.declare_train_naf, _train_naf.train_naf),
        ("info", None, _info.info),
        ("verify", _verify.declare_verify, _verify.verify),
    ):
        command = commands.add_parser(
            name, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        command.set_defaults(run=run)
        if declare:
            declare(command)
    return parser


def _join_negatives(words: Sequence[str]) -> list[str]:
    """Lets `--point -5,3` reach the check of its range; argparse takes `-5,3` for a flag."""
    joined: list[str] = []
    for word in words:
        if joined and re.fullmatch(r"--\w+", joined[-1]) and re.match(r"-[\d.][^,]*,", word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _cache_compilations() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        jax.config.update("jax_compilation_cache_dir", str(Path(home, "jaxops")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _report(kind: str, message: object) -> None:
    print(f"jaxops: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


def _show_warning(message: object, *_: Any, **__: Any) -> None:
    _report("warning", message)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(_join_negatives(sys.argv[1:] if argv is None else argv))
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # Its faults become our one line.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _cache_compilations()
            arguments.run(arguments)
    except KeyboardInterrupt as error:
        _report("error", str(error) or "interrupted")
        return 130
    except Exception as error:
        _report("error", str(error) or type(error).__name__)
        return 1
    return 0
