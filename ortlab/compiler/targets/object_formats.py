"""Selects the reader for an object file's format."""

from ortlab.compiler.targets import coff, elf


def read_object_file(code: bytes) -> elf.ObjectFile | coff.ObjectFile:
    return coff.ObjectFile(code) if code.startswith(coff.MAGIC) else elf.ObjectFile(code)
