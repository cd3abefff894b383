"""What users' own code, as opposed to installed libraries, refers to."""

import os
import sys
import sysconfig
import types
from typing import Any

_LIBRARIES = (sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)) + os.sep)


def imported_by_users() -> set[str]:
    """The modules that their modules' globals come from, and the packages of those."""
    modules = [each for each in list(sys.modules.values()) if _is_users(each)]
    names = {
        value.__name__ if isinstance(value, types.ModuleType) else str(value.__module__)
        for module in modules
        for value in list(vars(module).values())
        if issubclass(type(value), types.ModuleType | type | types.FunctionType)
    }
    return names | {name.partition(".")[0] for name in names}


def used_by(code: Any) -> list[Any]:
    """What a class or function reads from outside its arguments. Libraries are trusted."""
    cells = [cell for cell in getattr(code, "__closure__", None) or () if cell != types.CellType()]
    used = [cell.cell_contents for cell in cells] if isinstance(code, types.FunctionType) else []
    if not _is_users(sys.modules.get(str(code.__module__))):
        return used
    if isinstance(code, type):
        members = [(name, _unwrapped(member)) for name, member in vars(code).items()]
        return [*code.__bases__, *(each for name, each in members if _is_state(name, each))]
    names = sorted(_names_in(code.__code__))
    used += [code.__globals__[name] for name in names if name in code.__globals__]
    for module in [each for each in used if isinstance(each, types.ModuleType) and _is_users(each)]:
        used += [vars(module)[name] for name in names if name in vars(module)]
    return used


def _is_users(module: Any) -> bool:
    own = getattr(module, "__dict__", {})  # past the __getattr__ of a lazy module
    if not isinstance(path := own.get("__file__"), str):  # a notebook's, or built in
        return bool(own.get("__name__") == "__main__")
    return not (path.startswith(_LIBRARIES) or "site-packages" in path or "dist-packages" in path)


def _unwrapped(member: Any) -> Any:
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    return member.fget if isinstance(member, property) else member


def _is_state(name: str, member: Any) -> bool:
    if isinstance(member, types.FunctionType):
        return name != "__init__"  # it has run already
    return not (name.startswith(("__", "_abc_")) or hasattr(type(member), "__get__"))


def _names_in(code: types.CodeType) -> set[str]:
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return set(code.co_names).union(*inner)
