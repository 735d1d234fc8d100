"""Modern optimizers and a quantized KV cache for the CPU, on NumPy and DLPack arrays.

opt = spanstep.Optimizer(max_grad_norm=1.0)
groups = opt.add_groups(spanstep.Muon(lr=0.02), spanstep.AdamW())
opt.add(groups, "w", w, dw)
opt.step()

For JAX there is `spanstep.jax.optimizer`, and for PyTorch `spanstep.torch.Optimizer`.
"""

import importlib as _importlib
import typing as _typing

from . import _core
from . import recipes as recipes
from ._kv_cache import KvCache as KvCache
from ._lut import Lut as Lut
from ._lut import PackedPage as PackedPage
from ._optimizer import Optimizer as Optimizer
from ._optimizer import ParamStats as ParamStats
from ._optimizer import RecipeGroups as RecipeGroups
from ._optimizer import StepReport as StepReport
from ._options import Recipe as Recipe
from ._options import Rule as Rule
from ._options import schedule as schedule
from .rules import *  # noqa: F403

__version__ = _core.version()

if _typing.TYPE_CHECKING:
    from . import jax as jax
    from . import torch as torch
else:
    # Fixed now, so that `import *` never replaces the caller's own `jax` or `torch`.
    __all__ = [name for name in globals() if not name.startswith("_")]

    def __getattr__(name: str) -> object:
        """Imports a host only when it is first used."""
        if name not in ("jax", "torch"):
            raise AttributeError(f"module 'spanstep' has no attribute {name!r}")
        return _importlib.import_module(f"{__name__}.{name}")
