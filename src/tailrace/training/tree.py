"""Rows as one run of tokens, in which a prompt stands once for all the rows that have it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tailrace.batch.indices import Ints, offsets_of, spread


@dataclass(frozen=True)
class Tree:
    """The tokens are nodes, one after another. A node attends to its parent, if it has one, and then to itself.

    A prompt of several rows is a parent, and their responses are its children. A response's last token predicts
    nothing, and is left out. The rows `ab|cde`, `ab|fg` and `h|ij` have 12 tokens, of which the model reads 7:

        index      0 1   2 3   4   5 6
        tokens     a b | c d | f | h i      the nodes, whose `parents` are None, 0, 0 and None
        positions  0 1 | 2 3 | 2 | 0 1      as in the rows, so c and f are both third
        keys       0 1 | 0 1 2 3 | 0 1 4 | 5 6

    `predicting` is [1, 2, 3, 1, 4, 5, 6]. So b predicts both c and f, and autograd adds up what both rows send
    back into the prompt: the gradient is that of the rows run one by one.
    """

    tokens: Ints
    lengths: list[int]
    parents: list[int | None]
    predicting: Ints  # for each response token, in the order of the rows, the token before it

    @staticmethod
    def of(prompts: Sequence[Ints], responses: Sequence[Ints]) -> "Tree":
        """No prompt and no response is empty."""
        siblings: dict[bytes, list[int]] = {}
        for row, prompt in enumerate(prompts):
            siblings.setdefault(prompt.tobytes(), []).append(row)
        nodes: list[Ints] = []
        parents: list[int | None] = []
        predicting: dict[int, Ints] = {}
        end = 0
        for rows in siblings.values():
            root, prompt = len(nodes), prompts[rows[0]]
            nodes.append(prompt)
            parents.append(None)
            end += len(prompt)
            last = end - 1
            for row in rows:
                own = responses[row][:-1]
                predicting[row] = np.r_[last, end : end + len(own)]
                end += len(own)
                if len(rows) == 1:
                    nodes[root] = np.concatenate([prompt, own])
                elif len(own):
                    nodes.append(own)
                    parents.append(root)
        ordered = np.concatenate([predicting[row] for row in range(len(prompts))])
        return Tree(np.concatenate(nodes), list(map(len, nodes)), parents, ordered)

    @property
    def inherited(self) -> Ints:
        """How many tokens come before each node in its rows."""
        return np.array([0 if parent is None else self.lengths[parent] for parent in self.parents], np.int64)

    @property
    def positions(self) -> Ints:
        return spread(self.inherited, np.array(self.lengths))

    @property
    def keys(self) -> Ints:
        """Node by node, the tokens that it sees."""
        starts = offsets_of(np.array(self.lengths))[:-1]
        parent_starts = starts[[parent or 0 for parent in self.parents]]
        runs = np.stack([parent_starts, starts], 1), np.stack([self.inherited, self.lengths], 1)
        return spread(runs[0].ravel(), runs[1].ravel())
