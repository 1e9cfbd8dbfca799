"""The binding that Python derives from the headers, against what a C compiler makes of them."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

from _recurd_programs import prefix
from recurd._descriptors import OPERANDS, PARAMETERS
from recurd._headers import Declarations
from recurd._library import c


def test_the_structs_are_laid_out_as_in_c(tmp_path: Path) -> None:
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    facts = {name: value for name, value in vars(c).items() if isinstance(value, int)}
    for name, struct in vars(c).items():
        for field, _ in getattr(struct, "_fields_", ()):
            facts[f"sizeof({name})"] = ctypes.sizeof(struct)
            facts[f"offsetof({name}, {field})"] = getattr(struct, field).offset
            facts[f"sizeof((({name} *)0)->{field})"] = getattr(struct, field).size
    assert len(facts) > 300
    lines = [f'#include "{header}"' for header in (prefix() / "include/recurd").iterdir()]
    lines += [f'_Static_assert({what} == {value}, "{what}");' for what, value in facts.items()]
    source = tmp_path / "layout.c"
    source.write_text("\n".join(lines))
    subprocess.run(["cc", "-fsyntax-only", f"-I{prefix()}/include", source], check=True)


def test_every_exported_function_is_bound() -> None:
    headers = "".join(path.read_text() for path in (prefix() / "include/recurd").iterdir())
    bound = [each for each in vars(c).values() if isinstance(each, ctypes._CFuncPtr)]
    assert len(bound) == headers.count("\nRECURD_API ")


def test_parameters_get_their_c_types() -> None:
    declared = Declarations("""
typedef struct recurd_a {\n size_t size; /* not; a field */\n} recurd_a;
RECURD_API const char *recurd_f(const recurd_a *a, const char *const *ids,
                                int64_t at, recurd_opaque *handle, bool wait);
""")
    a, pointer = ctypes.POINTER(declared.types["recurd_a"]), ctypes.c_void_p
    want = [ctypes.c_char_p, a, pointer, ctypes.c_int64, pointer, ctypes.c_bool]
    assert declared.functions == {"recurd_f": want}


def test_a_declaration_that_cannot_be_read_is_not_skipped() -> None:
    with pytest.raises(ValueError, match="int32_t x, y"):
        Declarations("typedef struct recurd_a { int32_t x, y; } recurd_a;")


def test_a_misspelt_field_is_refused() -> None:
    with pytest.raises(AttributeError):
        c.recurd_prefix(token=0)


def test_a_name_is_a_parameter_in_every_operator_or_in_none() -> None:
    assert {"A_log", "u", "conv_weight"} < PARAMETERS
    for operands in OPERANDS.values():
        for name, operand in operands.items():
            assert (operand.role == "parameter") == (name in PARAMETERS)
