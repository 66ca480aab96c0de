"""The primitives: each one's operands, portable form, derivatives and recipes, declared once.

This module has what is common to all ops. Each family's own are in its folder.
"""

from diffqr.ops._matrices import identity, zeros
from diffqr.ops._op import OPS, Op, Rules, SplitForm, all_recipes, shapes_of, watch_ops
from diffqr.ops._scope import Library, Scope, routine
from diffqr.ops._sharing import apply_broadcast, apply_sharing, common_batch, stretch
from diffqr.ops._spec import Array, Arrays, Element, Options, Shape, Spec
from diffqr.ops._team import Blocks, OnBlocks, Team, sliced_along
from diffqr.ops._vectors import insert_axes, lacking_axes, pull_back, remove_axes

__all__ = [
    "OPS",
    "Array",
    "Arrays",
    "Blocks",
    "Element",
    "Library",
    "OnBlocks",
    "Op",
    "Options",
    "Rules",
    "Scope",
    "Shape",
    "Spec",
    "SplitForm",
    "Team",
    "all_recipes",
    "apply_broadcast",
    "apply_sharing",
    "common_batch",
    "identity",
    "insert_axes",
    "lacking_axes",
    "pull_back",
    "remove_axes",
    "routine",
    "shapes_of",
    "sliced_along",
    "stretch",
    "watch_ops",
    "zeros",
]
