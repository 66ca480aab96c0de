"""Containers of every kind, in the arguments that are differentiated and in the others."""

import collections
import dataclasses
import functools
from typing import Any

import numpy as np
import pytest

import diffqr
from diffqr.autodiff._nests import MAX_DEPTH
from tests.support.references import assert_close

pytestmark = pytest.mark.routes("portable")
on_cpu = pytest.mark.libraries("numpy", "torch", "jax")
X = np.array([1.0, 2.0])


@dataclasses.dataclass
class Model:
    w: Any

    @functools.cached_property
    def square(self):
        return self.w**2


@dataclasses.dataclass(eq=False)
class Node:
    value: Any
    parent: Any = None
    children: Any = ()


class Settings(dict):
    def __init__(self, name, **entries):
        super().__init__(entries)
        self.name = name


class Attributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Mirrored(collections.OrderedDict):
    def __init__(self, w):
        super().__init__(w=w)
        self.w = w


class Point(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


class Layers(list):
    __slots__ = ("name",)


@on_cpu
def test_a_cached_property_does_not_hide_the_fields(lib):
    model = Model(lib.asarray(X))
    cached = model.square
    assert_close(lib.to_numpy(diffqr.grad(lambda m: m.square.sum())(model).w), 2 * X)
    assert float(diffqr.jvp(lambda m: m.square.sum(), (model,), (model,))[1]) == 10
    assert model.square is cached
    model.square = cached * 3  # where it is not differentiated, it is as it was passed
    assert float(diffqr.grad(lambda a, m: a * m.square.sum())(1.0, model)) == 15


@on_cpu
def test_subclasses_keep_their_attributes(lib):
    x = lib.asarray(X)
    layers = Layers([x])
    layers.name = "net"
    nest = [Settings("run", w=x), Attributes(w=x), Mirrored(x), Point(x, 2), layers]

    def loss(a, nest):
        settings, attributes, mirrored, point, layers = nest
        assert (settings.name, layers.name, type(point), point[1]) == ("run", "net", Point, 2)
        total = settings["w"] + attributes.w + mirrored.w + point[0] + layers[0]
        settings.name = settings["w"] = attributes.w = layers[0] = None
        return a * total.sum()

    assert float(diffqr.grad(loss)(1.0, nest)) == 15
    g = diffqr.grad(loss, 1)(2.0, nest)
    assert [type(part) for part in g] == [type(part) for part in nest]
    for leaf in (g[0]["w"], g[1].w, g[2].w, g[2]["w"], g[3][0], g[4][0]):
        assert_close(lib.to_numpy(leaf), [2, 2])
    assert nest[0].name == "run" and nest[0]["w"] is nest[1].w is layers[0] is x


def family(x):
    root = Node(x)
    root.children = (Node(x * 2, root), Node(x * 3, root))
    return root


def chain(x, depth):
    return functools.reduce(lambda parent, _: Node(x, parent), range(depth), None)


@on_cpu
def test_what_is_not_differentiated_may_be_cyclic_or_deep(lib):
    x = lib.asarray(X)
    root = family(x)

    def loss(a, children, deep, dtype):
        assert children[0].parent.children is children and children[1].parent is not root
        assert diffqr.array_namespace(children, deep) is diffqr.array_namespace(x)
        children[0].parent.value = a * children[1].value
        return children[1].parent.value.sum(), children[0]

    g, aux = diffqr.grad(loss, has_aux=True)(2.0, root.children, chain(x, 3000), np.float32)
    assert float(g) == 9 and root.value is x
    assert aux.parent.children[0] is aux and type(aux.parent.value) is type(x)
    constant = diffqr.stop_gradient(root)
    assert constant.children[0].parent is constant


def test_what_is_passed_twice_is_one_object():
    def loss(a, first, second):
        first[0] += 1
        first.append(a)
        return second[1] * second[0].sum()

    shared = [X.copy()]
    assert diffqr.grad(loss)(1.0, shared, shared) == 5
    assert len(shared) == 1 and np.array_equal(shared[0], X)


def test_what_is_differentiated_must_be_a_tree_of_the_stated_depth():
    assert_close(diffqr.grad(lambda n: n.value.sum())(chain(X, MAX_DEPTH - 1)).value, [1, 1])
    for nest in (family(X), chain(X, MAX_DEPTH + 1)):
        with pytest.raises(ValueError, match=r"grad: an argument must be a tree of at most 400"):
            diffqr.grad(lambda n: n.value.sum())(nest)
    with pytest.raises(ValueError, match=r"vjp: the result must be a tree .* cyclic"):
        diffqr.vjp(family, X)


@pytest.mark.libraries("torch", "jax")
def test_registered_pytrees_are_containers(lib):
    class Box:
        def __init__(self, w, power):
            self.w, self.power = w, power

    if hasattr(lib, "jax"):
        register = lib.jax.tree_util.register_pytree_node
        register(Box, lambda b: ([b.w], b.power), lambda power, ws: Box(*ws, power))
    else:
        register = lib.torch.utils._pytree.register_pytree_node
        register(Box, lambda b: ([b.w], b.power), lambda ws, power: Box(*ws, power))
    x = lib.asarray(X)

    def loss(p):
        box = p["box"]
        xp = diffqr.array_namespace(box)
        return xp.sum(box.w**box.power * p["scale"] + diffqr.stop_gradient(box).w), box

    g, aux = diffqr.grad(loss, has_aux=True)({"box": Box(x, 3), "scale": 2.0})
    assert_close(lib.to_numpy(g["box"].w), 6 * X**2)
    assert_close(lib.to_numpy(aux.w), X)
    assert g["box"].power == 3 and float(g["scale"]) == 9
    moved = diffqr.jvp(lambda b: Box(b.w**2, 1), (Box(x, 2),), (Box(x, 2),))[1]
    assert_close(lib.to_numpy(moved.w), 2 * X**2)
