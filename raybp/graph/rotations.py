"""Simulated annealing on a binary tree of contractions (Kalachev, Panteleev and Yung, 2021).

Each node has the set of variables that it shares with the rest of the tree, as a row of bit words. A
rotation turns ((a, b), c) into ((a, c), b), which changes one set and the cost of two nodes.
"""

from typing import Any, NamedTuple

import numpy as np

from raybp._numba.compiling import by_reference, inlined, kernel
from raybp._numba.deferred import intrinsic, types
from raybp._numba.random import random_bits
from raybp.arrays import Floats, Ints, Longs

WORD = 64
_CHANCES = 256


@by_reference
class ContractionTree(NamedTuple):
    """The leaves come first. All variables of a word have the same number of states."""

    children: Ints  # Two per node.
    sets: Longs  # (nodes, words)
    powers: Floats  # (words, WORD + 1): the entries of a table on so many variables of a word.
    products: Floats  # Per node, the entries of its children's product.
    messages: Floats  # Per node, the entries of its set.
    tolerated: Floats  # Working memory.
    random: Longs


def new_tree(children: Ints, sets: Longs, powers: Floats, seed: int) -> ContractionTree:
    count = children.size // 2
    state = np.zeros(count), np.zeros(count), np.empty(_CHANCES), np.array([seed], np.int64)
    return ContractionTree(children, sets, powers, *state)


@intrinsic
def _count_bits(_: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, arguments: builder.ctpop(
        arguments[0]
    )


@inlined
def _entries(tree: ContractionTree, word: int, bits: int) -> float:
    return tree.powers[np.uint64(word * (WORD + 1) + _count_bits(bits))]


@kernel
def anneal(
    tree: ContractionTree, leaves: int, temperature: float, sweeps: int, message_cost: float, floor: float
) -> float:
    """Try a rotation at every node, `sweeps` times. Return the cost: products, and messages at their price.

    A rotation is judged by the ratio of the two nodes' costs, each side plus `floor`.
    """
    children, sets, count = tree.children, tree.sets, tree.products.size
    words = sets.size // count
    for i in range(_CHANCES):
        tree.tolerated[i] = ((i + 0.5) / _CHANCES) ** -temperature
    for node in range(leaves, count):
        left, right, product, message = children[2 * node], children[2 * node + 1], 1.0, 1.0
        for w in range(words):
            product *= _entries(tree, w, sets[left * words + w] | sets[right * words + w])
            message *= _entries(tree, w, sets[node * words + w])
        tree.products[node], tree.messages[node] = product, message
    for _ in range(sweeps):
        for node in range(leaves, count):
            bits = random_bits(tree.random)
            side, inner_side = bits & 1, (bits >> 1) & 1
            if children[2 * node + side] < leaves:
                side = 1 - side
            inner, c = children[2 * node + side], children[2 * node + 1 - side]
            if inner < leaves:
                continue
            a, b = children[2 * inner + inner_side], children[2 * inner + 1 - inner_side]
            of_a, of_b, of_c = sets[a * words :], sets[b * words :], sets[c * words :]
            above = sets[node * words :]
            lower, message, upper = 1.0, 1.0, 1.0
            for w in range(words):
                joined = of_a[w] | of_c[w]
                shared = joined & (of_b[w] | above[w])
                lower *= _entries(tree, w, joined)
                message *= _entries(tree, w, shared)
                upper *= _entries(tree, w, shared | of_b[w])
            old = tree.products[node] + tree.products[inner] + message_cost * tree.messages[inner] + floor
            if (
                lower + upper + message_cost * message + floor
                < old * tree.tolerated[(bits >> 2) & (_CHANCES - 1)]
            ):
                for w in range(words):
                    sets[inner * words + w] = (of_a[w] | of_c[w]) & (of_b[w] | above[w])
                children[2 * inner + 1 - inner_side], children[2 * node + 1 - side] = c, b
                tree.products[inner], tree.messages[inner], tree.products[node] = lower, message, upper
    cost = 0.0
    for node in range(leaves, count):
        cost += tree.products[node] + message_cost * tree.messages[node]
    return cost
