"""Fuse matmuls that share an input, such as the q, k and v projections of a layer."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ...graph.builder import Builder, replace_all_uses
from ..matmuls import MatMul, find_matmuls


class FuseMatMuls(ir.passes.InPlacePass):
    """x @ A, x @ B becomes Split(x @ [A B]), so x is read and quantized once.

    Invariant: outputs keep their names and values, and no weight is duplicated.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        matmuls = find_matmuls(model)
        siblings: dict[tuple[ir.Value, ir.Graph | None], list[MatMul]] = {}
        for matmul in (matmul for uses in matmuls.values() for matmul in uses):
            siblings.setdefault((matmul.input, matmul.node.graph), []).append(matmul)
        # Both branches of an If use the same group of weights, and must share the fused weight.
        groups: dict[tuple[str, ...], list[list[MatMul]]] = {}
        for group in siblings.values():
            if len(group) > 1:
                groups.setdefault(tuple(matmul.name for matmul in group), []).append(group)

        op = Builder(model)
        modified = False
        for names, occurrences in groups.items():
            if any(len(matmul.initializer.uses()) != len(occurrences) for matmul in occurrences[0]):
                continue
            weight = np.concatenate([matmul.weight for matmul in occurrences[0]], axis=1)
            fused = op.add_initializer(f"{names[0]}+{len(names) - 1}", weight)
            for group in occurrences:
                self._fuse_group(op, group, fused)
            modified = True
        RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, modified)

    def _fuse_group(self, op: Builder, group: list[MatMul], fused: ir.Value) -> None:
        graph = group[0].node.graph
        nodes = {matmul.node for matmul in group}
        assert graph is not None
        op.insert_before(next(node for node in graph if node in nodes))
        split_sizes = [matmul.weight.shape[1] for matmul in group]
        result = op.MatMul(group[0].input, fused)
        if any(matmul.bias is not None for matmul in group):
            biases = [
                np.zeros(size, np.float32) if matmul.bias is None else matmul.bias
                for matmul, size in zip(group, split_sizes, strict=True)
            ]
            result = op.Add(result, np.concatenate(biases))
        parts = op.Split(result, split_sizes, axis=-1, outputs=len(group))
        for matmul, part in zip(group, parts, strict=True):
            replace_all_uses(matmul.output, part)
