"""Lowering to ExecuTorch programs, for XNNPACK and for Core ML."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS, MeanDimConfig
from executorch.backends.xnnpack.partition.config.generic_node_configs import (
    BroadcastBinaryConfig,
    GenericNodePartitionerConfig,
)
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.lowered_backend_module import get_lowered_submodules
from executorch.exir.passes import MemoryPlanningPass

from ....runtime.streaming.contract import DECODER, ENCODER, get_component
from ....runtime.streaming.executorch_engine import get_method_name
from ..quantization import quantize_steps
from . import Graph, Lowering


def write_xnnpack(lowering: Lowering) -> None:
    if lowering.quantization is not None:
        lowering = replace(lowering, steps=quantize_steps(lowering.steps, lowering.quantization))
    write_programs(lowering, Graph.export_program, _build_xnnpack_partitioner)


def _build_xnnpack_partitioner() -> XnnpackPartitioner:
    """A delegated mean becomes XNNStaticMean, which ExecuTorch 1.3.1 cannot load."""
    configs = [config for config in ALL_PARTITIONER_CONFIGS if config is not MeanDimConfig]
    return XnnpackPartitioner(list(map(_keep_constants_outside, configs)))


def _keep_constants_outside(config: Any) -> Any:
    """Make an elementwise operator take its constant operand as an input of the delegate.

    XNNPACK does not copy such a constant, and older runtimes free a delegate's after loading.
    """
    if not issubclass(config, BroadcastBinaryConfig):
        return config
    members = {"get_node_and_deps": GenericNodePartitionerConfig.get_node_and_deps}
    return type(config.__name__, (config,), members)


def write_programs(
    lowering: Lowering,
    export_program: Callable[[Graph], torch.export.ExportedProgram],
    build_partitioner: Callable[[], Any],
    rewrite_payload: Callable[[bytes], bytes] | None = None,
) -> None:
    """Write the encoder's file and the decoder's, whose methods share their weights."""
    for component in (ENCODER, DECODER):
        graphs = [g for g in lowering.list_graphs() if get_component(g.name) == component]
        methods = {get_method_name(graph.name): export_program(graph) for graph in graphs}
        edge = to_edge_transform_and_lower(
            methods,
            partitioner=[build_partitioner()],
            compile_config=EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True),
        )
        if rewrite_payload:
            for _, lowered, _ in get_lowered_submodules(edge.exported_program().graph_module):
                lowered._processed_bytes = rewrite_payload(lowered.processed_bytes)
        # Inputs stay in the caller's memory, so no cache is copied on the way in.
        planning = MemoryPlanningPass(alloc_graph_input=False)
        program = edge.to_executorch(ExecutorchBackendConfig(memory_planning_pass=planning))
        with lowering.get_path(component).open("wb") as file:
            program.write_to_file(file)
