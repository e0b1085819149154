"""Rewrite an encoder's files, before a model stores them, so that encoding takes less time."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper, numpy_helper
from tokenizers import Regex, Tokenizer, normalizers

_SKIPPED_TEXT = r"""\b(?:a|an|the|i|my|it|there|is|are|am|be|do|does|can|should)\b|[?,.!:;()"]"""
"""A fifth of the tokens of an English title. Skipping prepositions too would lower the MRR."""
_CONSTANTS = {
    "token/one": np.float32(1),
    "token/step": np.float32(1 / 127),
    "token/min_range": np.float32(1e-12),
    "token/zero_point": np.uint8(128),
    "token/axes": np.array([-1], np.int64),
}


def skip_function_words(tokenizer_file: bytes) -> bytes:
    """Return a lower-casing English tokenizer that also drops the matches of `_SKIPPED_TEXT`."""
    tokenizer = Tokenizer.from_buffer(tokenizer_file)
    replacement = normalizers.Replace(Regex(_SKIPPED_TEXT), " ")
    tokenizer.normalizer = normalizers.Sequence(
        [*filter(None, [tokenizer.normalizer]), replacement]
    )
    return str(tokenizer.to_str()).encode()


def quantize_by_token(network: bytes) -> bytes:
    """Return the ONNX `network` with a quantization scale for each token, not for each batch.

    Dynamic quantization computes x·W as Mul(Cast(MatMulInteger(DynamicQuantizeLinear(x), W)), s),
    where x has one scale, so a text's result depends on the rest of its batch. A network with no
    such step, or with one of another form, is returned unchanged.
    """
    model = onnx.load_from_string(network)
    nodes = list(model.graph.node)
    producers = {name: node for node in nodes for name in node.output}
    quantized = {node.output[0] for node in nodes if node.op_type == "DynamicQuantizeLinear"}
    products = {
        node.output[0]: chain
        for node in nodes
        if (chain := _find_product_chain(node, producers)) and chain[1].input[0] in quantized
    }
    if not products or len(products) != sum(name in quantized for n in nodes for name in n.input):
        return network

    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    replaced_outputs = {node.output[0] for chain in products.values() for node in chain}
    new_nodes = []
    for node in nodes:
        if node.op_type == "DynamicQuantizeLinear":
            new_nodes += _build_quantization(node, opset)
        elif node.output[0] in products:
            new_nodes += _build_product(products[node.output[0]][1], node)
        elif node.output[0] not in replaced_outputs:
            new_nodes.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(new_nodes)
    used_names = {name for node in new_nodes for name in node.input}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name)
        for name, value in _CONSTANTS.items()
        if name in used_names
    )
    if all(entry.domain != "com.microsoft" for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return bytes(model.SerializeToString())


def _find_product_chain(
    node: onnx.NodeProto, producers: dict[str, onnx.NodeProto]
) -> list[onnx.NodeProto]:
    """Return the Cast and the MatMulInteger that `node` rescales, or [] if it is another node."""
    if node.op_type != "Mul":
        return []
    chain = [node]
    for op_type in "Cast", "MatMulInteger":
        producer = producers.get(chain[-1].input[0])
        if producer is None or producer.op_type != op_type:
            return []
        chain.append(producer)
    return chain[1:]


def _build_quantization(node: onnx.NodeProto, opset: int) -> list[onnx.NodeProto]:
    """Return nodes that divide each row by its own scale, and replace the outputs of `node`."""
    [values] = node.input
    quantized, scale, zero_point = node.output
    high, low, negated, extent, row_scale, scaled = (
        f"{quantized}/{name}" for name in ("high", "low", "negated", "extent", "scale", "scaled")
    )

    def reduce_rows(op_type: str, output: str) -> onnx.NodeProto:
        if opset >= 18:  # From this version, the axes are an input.
            return helper.make_node(op_type, [values, "token/axes"], [output])
        return helper.make_node(op_type, [values], [output], axes=[-1])

    return [
        reduce_rows("ReduceMax", high),
        reduce_rows("ReduceMin", low),
        helper.make_node("Neg", [low], [negated]),
        helper.make_node("Max", [high, negated, "token/min_range"], [extent]),
        helper.make_node("Mul", [extent, "token/step"], [row_scale]),
        helper.make_node("Div", [values, row_scale], [scaled]),
        helper.make_node("QuantizeLinear", [scaled, "token/one", "token/zero_point"], [quantized]),
        helper.make_node("Identity", ["token/one"], [scale]),
        helper.make_node("Identity", ["token/zero_point"], [zero_point]),
    ]


def _build_product(product: onnx.NodeProto, rescaling: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return nodes that compute the integer `product` with its `rescaling`, and the row scales."""
    quantized, weights, *zero_points = product.input
    [output] = rescaling.output
    inputs = [quantized, weights, "token/one", rescaling.input[1], *zero_points]
    unscaled = f"{output}/unscaled"
    return [
        helper.make_node("MatMulIntegerToFloat", inputs, [unscaled], domain="com.microsoft"),
        helper.make_node("Mul", [unscaled, f"{quantized}/scale"], [output]),
    ]
