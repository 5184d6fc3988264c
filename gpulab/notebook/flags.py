"""Reads the flags on a magic's first line."""

import argparse
import shlex
from typing import NoReturn

from gpulab.errors import Error


class Flags(argparse.ArgumentParser):
    def __init__(self, magic: str) -> None:
        super().__init__(magic, add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        message = message.replace("unrecognized arguments", "unknown flag")
        raise Error(
            f"{message[0].upper()}{message[1:]}. U{' '.join(self.format_usage().split())[1:]}"
        )

    def read(self, line: str) -> argparse.Namespace:
        try:
            # Word processors turn two hyphens into a dash.
            words = shlex.split(
                line.replace("—", "--").replace("–", "--").replace("\u00a0", " "), comments=True
            )
        except ValueError as error:
            self.error(str(error))
        return self.parse_args(words)
