"""Tensors to and from Triton's gRPC messages.

tritonclient's own classes check and copy more than a stream of small chunks can afford.
"""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from tokentide_client._transport import Tensors

_LENGTH = struct.Struct("<I")
_DTYPES = {
    name: np.dtype(triton_to_np_dtype(name))
    for name in ("BOOL", "UINT8", "INT32", "INT64", "UINT64", "FP16", "FP32", "FP64")
}


def encode_request(inputs: Tensors, request_id: str) -> bytes:
    request = service_pb2.ModelInferRequest(model_name="ensemble", id=request_id)
    request.parameters["triton_enable_empty_final_response"].bool_param = True
    for name, array in inputs.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        if array.dtype == object:
            content = b"".join(_LENGTH.pack(len(item)) + item for item in array.flat)
        else:
            content = array.tobytes()
        request.raw_input_contents.append(content)
    message: bytes = request.SerializeToString()
    return message


def decode_response(message: bytes) -> tuple[Tensors | None, str | None, bool]:
    """The arguments of `OnResponse`."""
    envelope = service_pb2.ModelStreamInferResponse.FromString(message)
    if envelope.error_message:
        return None, envelope.error_message, True
    response = envelope.infer_response
    outputs = {
        output.name: _decode_tensor(output.datatype, content).reshape(output.shape[:])
        for output, content in zip(response.outputs, response.raw_output_contents, strict=True)
    }
    return outputs or None, None, response.parameters["triton_final_response"].bool_param


def _decode_tensor(datatype: str, content: bytes) -> NDArray[Any]:
    if datatype != "BYTES":
        return np.frombuffer(content, _DTYPES[datatype])
    items = []
    end = 0
    while end < len(content):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(content, end)[0]
        items.append(content[start:end])
    return np.array(items, dtype=object)
