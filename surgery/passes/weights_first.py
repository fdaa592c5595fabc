"""Swap the operands of float matmuls with few rows, so that their weights are not copied."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ...graph.builder import Builder, replace_all_uses
from ...graph.dataflow import get_input
from ..matmuls import find_matmuls

_MAX_ROWS = 64


class PutWeightsFirst(ir.passes.InPlacePass):
    """x @ W.T becomes (W @ x.T).T where x has 2 to 64 rows.

    ONNX Runtime packs a copy of a matmul's second operand and reads it once per block of rows of
    the first. As the first operand, W is read once and never copied, so graphs that memory-map the
    same weights file also share its pages.
    Invariant: outputs keep their names, and their values up to summation order.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        op = Builder(model)
        modified = False
        for matmul in (matmul for uses in find_matmuls(model).values() for matmul in uses):
            source = get_input(matmul.node, 0)
            shape = matmul.input.shape
            if not matmul.transposed or shape is None or shape.rank() != 2:
                continue
            if not isinstance(row_count := shape[0], int) or not 1 < row_count <= _MAX_ROWS:
                continue
            op.insert_before(matmul.node)
            result = op.MatMul(matmul.initializer, op.Transpose(source, perm=[1, 0]))
            if matmul.bias is not None:
                # The optimizer would fuse an Add into a Gemm, and then swap the operands back.
                result = op.Sum(result, matmul.bias[:, None])
            replace_all_uses(matmul.output, op.Transpose(result, perm=[1, 0]))
            modified = True
        RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, modified)
