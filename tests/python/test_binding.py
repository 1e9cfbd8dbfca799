"""The ctypes declarations against the headers."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT

from recurd import _library, _structs

INCLUDES = [ROOT / "clients/c/include", ROOT / "protocol/include"]


def test_the_structs_are_laid_out_as_in_c(tmp_path: Path) -> None:
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    lines = ["#include <recurd/recurd.h>", "#include <recurd/ops.h>"]
    for name, struct in vars(_structs).items():
        if not hasattr(struct, "_fields_"):
            continue
        c_name = "recurd" + re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name)
        facts = {f"sizeof({c_name})": ctypes.sizeof(struct)}
        for field, *_ in struct._fields_:
            facts[f"offsetof({c_name}, {field})"] = getattr(struct, field).offset
            facts[f"sizeof((({c_name} *)0)->{field})"] = getattr(struct, field).size
        lines += [f'_Static_assert({what} == {value}, "{what}");' for what, value in facts.items()]
    assert len(lines) > 100
    source = tmp_path / "layout.c"
    source.write_text("\n".join(lines))
    includes = [f"-I{folder}" for folder in INCLUDES]
    subprocess.run(["cc", "-fsyntax-only", *includes, source], check=True)


def test_the_functions_take_what_the_headers_say() -> None:
    headers = "".join(path.read_text() for path in INCLUDES[0].glob("recurd/*.h"))
    declared = re.findall(r"RECURD_API ([\w *]+?)(recurd_\w+)\(([^)]*)\);", headers)
    plain = {
        "void": None,
        "bool": ctypes.c_bool,
        "size_t": ctypes.c_size_t,
        "int64_t": ctypes.c_int64,
        "uint32_t": ctypes.c_uint32,
    }

    def ctype(declaration: str) -> object:
        if "*" not in declaration:
            return plain.get(declaration.split()[0], ctypes.c_int)
        is_text = "char" in declaration.split() and declaration.count("*") == 1
        return ctypes.c_char_p if is_text else ctypes.c_void_p

    want = {
        name: (ctype(result), *(ctype(each) for each in arguments.split(",") if each != "void"))
        for result, name, arguments in declared
        if name in _library._PROTOTYPES
    }
    assert want == _library._PROTOTYPES
