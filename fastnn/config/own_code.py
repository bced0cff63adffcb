"""The user's Python files, which a config names: running them, and keeping copies that run anywhere."""

import ast
import hashlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, TypeVar

from fastnn.config.arguments import did_you_mean, parameters_of, require_arguments, typed_arguments
from fastnn.errors import HostReadError, Key, RunError, UserError

T = TypeVar("T")
_IMPORTED = "imports."  # a checkpoint holds the neighbour `blocks/norm.py` as `imports.blocks.norm.py`


class _Code(NamedTuple):
    source: bytes
    neighbours: dict[str, bytes]  # by the names of their copies


_modules: dict[str, ModuleType] = {}
_last_run: dict[Path, _Code] = {}
_folders: list[str] = []  # that were added to sys.path
_brought_in: dict[str, Path] = {}  # each neighbour in sys.modules, and the folder that it is from
_originals: dict[Path, Path] = {}  # of the copies in checkpoints


def load_file(path: Path, key: Key = ("model", "file")) -> ModuleType:
    """Run the file, unless it has been run as it now is. As for a script, its neighbours can be imported."""
    if any(path.parent.glob(f"{_IMPORTED}*.py")):  # a config names a checkpoint's copy
        _originals.setdefault(path, path)
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}", key) from None
    name = f"fastnn_model_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name in _modules and _last_run[path].source == source:
        return _modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None:
        raise UserError(f"{path} is not a Python file: its name must end in .py", key)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with _importing_beside(path):
        try:
            exec(compile(source, path, "exec"), vars(module))
        except Exception as error:
            del sys.modules[name]
            raise UserError(failure_in(path, error) + _advice_for_copy(path, error), key) from error
        _modules[name], _last_run[path] = module, _Code(source, _neighbours(path, source))
    return module


def failure_in(path: Path | None, error: BaseException) -> str:
    """The error, with the last line of the user's file that it passed through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    place = "" if path is None else f"{path}, line {lines[-1]}: " if lines else f"{path}: "
    return f"{place}{type(error).__name__}: {error}"


@contextmanager
def blamed_on(path: Path | None, key: Key, doing: str = "") -> Iterator[None]:
    """Make whatever the user's code raises a `UserError` that names its line."""
    try:
        yield
    except (UserError, RunError, MemoryError, HostReadError):
        raise
    except Exception as error:
        raise UserError(f"{doing}{', ' * bool(doing)}{failure_in(path, error)}", key) from error


def find_class(path: Path, name: object, base: type[T], key: Key) -> type[T]:
    """`key` is that of the block which has `file` and `class`."""
    found = {name: each for name, each in vars(load_file(path, (*key, "file"))).items() if isinstance(each, type)}
    classes = {name: each for name, each in found.items() if issubclass(each, base) and each is not base}
    if isinstance(name, str) and name in classes:
        return classes[name]
    package = base.__module__.split(".")[1:2]
    kind = ".".join(["fastnn", *(package if package in (["nn"], ["optim"]) else []), base.__name__])
    if isinstance(name, str) and name in found:
        mend = (
            "To port it from PyTorch, import fastnn in place of torch" if kind.count(".") > 1 else "Derive it from that"
        )
        raise UserError(f"`{name}` is no subclass of {kind}. {mend}", (*key, "class"))
    known = f"{path.name} has these {'classes' if base is object else f'subclasses of {kind}'}"
    hint = did_you_mean(str(name), classes)
    raise UserError(f"there is no class `{name}`.{hint} {known}: {', '.join(classes) or 'none'}", (*key, "class"))


def construct(
    path: Path, factory: type[T], options: Mapping[str, object], key: Key, offered: Mapping[str, object] | None = None
) -> T:
    """`options` are checked against the class's annotations. Of `offered`, it gets those that it has arguments for."""
    parameters = parameters_of(factory)
    arguments = {name: value for name, value in (offered or {}).items() if name in parameters}
    arguments |= typed_arguments(factory, factory.__name__, options, key)
    require_arguments(factory, factory.__name__, arguments, key)
    with blamed_on(path, (*key, "class")):
        return factory(**arguments)


def copies(files: Mapping[str, Path]) -> dict[str, bytes]:
    """What a checkpoint holds for these blocks' files: the code as it was run, even if it has been edited since."""
    held: dict[str, bytes] = {}
    for block, path in files.items():
        if path not in _last_run:
            load_file(path, (block, "file"))
        held |= {f"{block}.py": _last_run[path].source, **_last_run[path].neighbours}
    return held


def copy_in(checkpoint: Path, block: str, original: Path) -> Path:
    """The checkpoint's copy of a block's file, for `load_file`."""
    _originals[copy := checkpoint.absolute() / f"{block}.py"] = original
    return copy


class _Copies(importlib.abc.MetaPathFinder):
    """Finds the neighbours that a checkpoint holds. Its folder stays off sys.path, where model.py would hide one."""

    folder: Path | None = None

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if self.folder is None:
            return None
        if (file := self.folder / f"{_IMPORTED}{fullname}.__init__.py").is_file():
            return importlib.util.spec_from_file_location(fullname, file, submodule_search_locations=[])
        if (file := self.folder / f"{_IMPORTED}{fullname}.py").is_file():
            return importlib.util.spec_from_file_location(fullname, file)
        if "." in fullname or self.folder / f"{fullname}.py" in _originals:
            return None
        finder = importlib.machinery.PathFinder  # for files that were put there by hand
        return None if finder.find_spec(fullname) else finder.find_spec(fullname, [str(self.folder)])


_copies = _Copies()


@contextmanager
def _importing_beside(path: Path) -> Iterator[None]:
    """Two files in one process, such as a teacher's and a student's, may have different neighbours of one name."""
    for name in [name for name, folder in _brought_in.items() if folder != path.parent]:
        del _brought_in[name]
        sys.modules.pop(name, None)
    _copies.folder = path.parent if path in _originals else None
    if _copies.folder and _copies not in sys.meta_path:
        sys.meta_path.insert(0, _copies)
    home, others = str(_originals.get(path, path).parent), [each for each in sys.path if each not in _folders]
    _folders[:] = [each for each in dict.fromkeys([home, *_folders]) if each not in others]
    sys.path[:] = [*others, *_folders]
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in sys.modules.keys() - before:
            top = name.partition(".")[0]
            places = [path.parent / _IMPORTED, *(Path(folder, top) for folder in (home, path.parent))]
            origin = str(getattr(sys.modules[name], "__file__", None) or getattr(sys.modules[name], "__path__", ""))
            if top != "fastnn" and any(str(place) in origin for place in places):
                _brought_in[name] = path.parent


def _advice_for_copy(path: Path, error: Exception) -> str:
    if path not in _originals or not isinstance(error, ModuleNotFoundError):
        return ""
    return (
        f"\nThe checkpoint holds {_originals[path].name}, but not this. Install the package, or copy your other files "
        f"into {path.parent}, or put their folder in PYTHONPATH"
    )


def _neighbours(path: Path, source: bytes) -> dict[str, bytes]:
    """The modules and packages beside the file that it imports, and those that they do."""
    if path in _originals:
        return {each.name: each.read_bytes() for each in path.parent.glob(f"{_IMPORTED}*.py")}
    found: dict[str, bytes] = {}
    seen, waiting = {"fastnn"}, [source]
    while waiting:
        names = set(_imported_names(waiting.pop())) - seen
        seen |= names
        for file in (file for name in sorted(names) for file in _files_of(name, path.parent)):
            parts = file.relative_to(path.parent).parts
            waiting.append(found.setdefault(_IMPORTED + ".".join(parts), file.read_bytes()))
            for depth in range(1, len(parts)):  # a folder with no __init__.py is a package too
                if not path.parent.joinpath(*parts[:depth], "__init__.py").exists():
                    found[f"{_IMPORTED}{'.'.join(parts[:depth])}.__init__.py"] = b""
    return found


def _imported_names(source: bytes) -> Iterator[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # in a package's file that nothing imports
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _files_of(name: str, folder: Path) -> list[Path]:
    """Nothing, unless Python would import `name` from `folder`."""
    if not ((folder / f"{name}.py").is_file() or (folder / name).is_dir()) or not (
        spec := importlib.util.find_spec(name)
    ):
        return []
    if str(folder / name) in (spec.submodule_search_locations or ()):
        return sorted((folder / name).rglob("*.py"))
    return [folder / f"{name}.py"] if spec.origin == str(folder / f"{name}.py") else []
