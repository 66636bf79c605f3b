"""Making `import paddle` find this package. Nothing does so unless it is asked to."""

from __future__ import annotations

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

from unpadded.fluid.errors import OUT_OF_SCOPE

# The first prefix that fits a module's name is replaced.
_PREFIXES = {
    "paddle.fluid": "unpadded.fluid",
    "paddle.reader": "unpadded.fluid.decorators",
    "paddle.version": "unpadded.fluid.version",
    "paddle": "unpadded.fluid.paddle",
}


def install_as_paddle() -> None:
    """From now on, in this process, `import paddle` and `import paddle.fluid` give this package."""
    if _FINDER in sys.meta_path:
        return
    if "paddle" in sys.modules:
        raise RuntimeError(
            "Another paddle is imported already. Call install_as_paddle before that."
        )
    sys.meta_path.insert(0, _FINDER)


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        prefix = next((p for p in _PREFIXES if f"{fullname}.".startswith(f"{p}.")), None)
        if prefix is None:
            return None
        ours = _PREFIXES[prefix] + fullname.removeprefix(prefix)
        if ours not in sys.modules and find_spec(ours) is None:
            raise ModuleNotFoundError(
                f"unpadded.fluid has no {fullname}. See docs/fluid.md. {OUT_OF_SCOPE}",
                name=fullname,
            )
        return ModuleSpec(fullname, self, loader_state=ours)

    def exec_module(self, module: ModuleType) -> None:
        # The import system hands out whatever is in sys.modules after this call.
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


_FINDER = _Finder()
