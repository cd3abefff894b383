"""The shape of the source tree, read from its text. The layers are in pyproject.toml."""

import ast
from collections import Counter, defaultdict
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MOST_FILES = 15
MAY_USE_PRIVATE_MODULES = ("datamod.compat.", "hydra_plugins.")


class Module:
    def __init__(self, name, text, is_package=False):
        self.name, self.is_package, self.tree = name, is_package, ast.parse(text)

    def imports(self):
        """In full, as `a.b.c` for `from a.b import c`, wherever the statement stands."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{self.origin(node)}.{alias.name}" for alias in node.names)

    def origin(self, node):
        if not node.level:
            return node.module
        package = self.name.split(".") if self.is_package else self.name.split(".")[:-1]
        parents = package[: len(package) - node.level + 1]
        return ".".join(filter(None, [*parents, node.module]))

    def is_lazy_package(self):
        functions = (node.name for node in self.tree.body if isinstance(node, ast.FunctionDef))
        return self.is_package and "__getattr__" in functions

    def types(self):
        for node in self.tree.body:
            match node:
                case ast.ClassDef(name=name):
                    yield name
                case ast.AnnAssign(target=ast.Name(id=name), annotation=ast.Name(id="TypeAlias")):
                    yield name
                case ast.Assign(targets=[ast.Name(id=name)], value=value) if is_alias(name, value):
                    yield name


def is_alias(name, value):
    """An alias is named like a class. A type variable is private to the signatures that use it."""
    is_named_like_a_class = name.lstrip("_")[:1].isupper() and not name.isupper()
    is_type_variable = isinstance(value, ast.Call) and ast.unparse(value.func).endswith("TypeVar")
    return is_named_like_a_class and not is_type_variable


def is_private(dotted):
    return any(part.startswith("_") and not part.endswith("__") for part in dotted.split("."))


@cache
def modules_in(folder):
    top = ROOT / folder if folder == "benchmarks" else ROOT  # its scripts import from beside them
    found = []
    for path in sorted((ROOT / folder).rglob("*.py")):
        name = ".".join(path.relative_to(top).with_suffix("").parts).removesuffix(".__init__")
        found.append(Module(name, path.read_text("utf-8"), is_package=path.stem == "__init__"))
    assert found
    return found


def source_modules():
    return [*modules_in("datamod"), *modules_in("hydra_plugins"), *modules_in("benchmarks")]


def find_cycle(modules):
    names = {module.name for module in modules}
    graph = defaultdict(set)
    for module in modules:
        if module.is_lazy_package():
            continue
        for imported in module.imports():
            target = imported if imported in names else imported.rpartition(".")[0]
            graph[module.name].add(target)
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def repeated_types(modules):
    homes = defaultdict(set)
    for module in modules:
        for name in module.types():
            homes[name.lstrip("_")].add(module.name)
    return {name: sorted(places) for name, places in homes.items() if len(places) > 1}


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["datamod", "benchmarks"])
def test_imports_form_no_cycle(folder):
    assert find_cycle(modules_in(folder)) == []


@pytest.mark.parametrize(
    "way_back",
    [
        "import top.a",
        "from top import a",
        "from .a import A",
        "def late():\n    from top.a import A",
        "if TYPE_CHECKING:\n    from top.a import A",
    ],
)
def test_a_cycle_is_found_however_it_is_written(way_back):
    modules = [Module("top.a", "from top.b import B"), Module("top.b", way_back)]
    assert set(find_cycle(modules)) == {"top.a", "top.b"}


@pytest.mark.parametrize("folder", ["datamod", "benchmarks"])
def test_no_folder_is_crowded(folder):
    files = (path for path in (ROOT / folder).rglob("*.py") if path.stem != "__init__")
    counts = Counter(str(path.parent.relative_to(ROOT)) for path in files)
    assert {name: count for name, count in counts.items() if count > MOST_FILES} == {}


@pytest.mark.slow
def test_no_two_types_share_a_name():
    assert repeated_types([*modules_in("datamod"), *modules_in("benchmarks")]) == {}


@pytest.mark.parametrize("twin", ["class _Row: ...", "Row = list[int]", "Row: TypeAlias = 'int'"])
def test_a_repeated_name_is_found_however_it_is_defined(twin):
    assert repeated_types([Module("a", "class Row: ..."), Module("b", twin)]) == {"Row": ["a", "b"]}


def test_no_module_imports_a_private_name_of_another():
    ours = {module.name.partition(".")[0] for module in source_modules()}
    offenders = [
        f"{module.name} imports {imported}"
        for module in source_modules()
        for imported in module.imports()
        if is_private(imported) and imported.partition(".")[0] in ours
    ]
    assert offenders == []


def test_only_the_compatibility_modules_import_private_parts_of_libraries():
    ours = {module.name.partition(".")[0] for module in source_modules()}
    offenders = [
        f"{module.name} imports {imported}"
        for module in source_modules()
        if not module.name.startswith(MAY_USE_PRIVATE_MODULES)
        for imported in module.imports()
        if is_private(imported) and imported.partition(".")[0] not in ours
    ]
    assert offenders == []


@pytest.mark.slow
def test_no_test_module_is_imported():
    names = {module.name for module in modules_in("tests")}
    tests = {name for name in names if name.rpartition(".")[2].startswith("test_")}
    offenders = [
        f"{module.name} imports {imported}"
        for module in modules_in("tests")
        for imported in module.imports()
        if imported in tests or imported.rpartition(".")[0] in tests
    ]
    assert offenders == []
