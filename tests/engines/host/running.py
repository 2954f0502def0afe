"""Runs models on the host engine alone."""

import onnx

from app.engines.host.segments import build_segment
from app.engines.host.sessions import HostSession, Segment, open_segment
from tests.oracle import single


def run_on_host(model, inputs):
    """The outputs by name. As in a partition, they have the types that inference gives them."""
    values = dict(inputs)
    HostSession(build_segment(onnx.shape_inference.infer_shapes(model)), threads=1).run(values)
    return {output.name: values[output.name] for output in model.graph.output}


def run_single_node(op_type, *inputs, domain="", opset=21, **options):
    """The only output, or a list of them. The keywords are those of `single`."""
    model, request = single(op_type, *inputs, opset=21 if domain else opset, **options)
    if domain:
        model.graph.node[0].domain = domain
        model.opset_import.add(domain=domain, version=1 if domain == "com.microsoft" else opset)
    outputs = list(run_on_host(model, request).values())
    return outputs[0] if len(outputs) == 1 else outputs


def open_interpreter(model):
    """A function from inputs to outputs, even if ONNX Runtime could run the model as a whole."""
    content = onnx.shape_inference.infer_shapes(model).SerializeToString()
    return open_segment(Segment(content, "interpreter"), threads=1)
