"""Calls a server as its users do, with nothing but `tritonclient.grpc`."""

import json
import queue
import urllib.request
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import tritonclient.grpc as grpcclient
from tritonclient.utils import np_to_triton_dtype

from tokentide.backend.tensors import ENGINE_INPUTS, ENSEMBLE_INPUTS, NUMPY_TYPES

TIMEOUT_S = 180


def tensors(model="ensemble", **values):
    """One row of inputs. A value that is an array already stays as it is."""
    table = ENSEMBLE_INPUTS if model == "ensemble" else ENGINE_INPUTS
    return {
        name: value
        if isinstance(value, np.ndarray)
        else np.array(
            [value if isinstance(value, list) else [value]], NUMPY_TYPES[table[name].data_type]
        )
        for name, value in values.items()
    }


def infer_inputs(arrays):
    return [
        grpcclient.InferInput(
            name, array.shape, np_to_triton_dtype(array.dtype)
        ).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


@dataclass
class Message:
    request_id: str
    outputs: dict
    error: str | None
    final: bool


class Replies:
    """The responses to one request, read as they are asked for."""

    def __init__(self):
        self.arrived = queue.SimpleQueue()
        self.messages = []

    def read(self):
        self.messages.append(self.arrived.get(timeout=TIMEOUT_S))
        return self.messages[-1]

    def finish(self):
        while not (self.messages and self.messages[-1].final):
            self.read()
        return self

    @property
    def error(self):
        return self.finish().messages[-1].error

    def each(self, name):
        """That output of every response that has it. The request must have succeeded."""
        assert self.error is None, self.error
        return [message.outputs[name] for message in self.messages if name in message.outputs]

    def flat(self, name):
        values = [value for array in self.each(name) for value in array.ravel().tolist()]
        return [value.decode() if isinstance(value, bytes) else value for value in values]

    @property
    def text(self):
        return "".join(self.flat("text_output"))

    @property
    def reason(self):
        (reason,) = self.flat("finish_reason")
        return reason

    def by_index(self, index):
        """The joined text for each `batch_index` or `sequence_index`."""
        texts = defaultdict(str)
        for key, text in zip(self.flat(index), self.flat("text_output"), strict=True):
            texts[key] += text
        return dict(texts)


class Stream(Replies):
    """A gRPC stream of its own, with one request on it, or more after `send`."""

    def __init__(self, server, model="ensemble", request_id="", deadline_s=TIMEOUT_S, **values):
        super().__init__()
        self.client = grpcclient.InferenceServerClient(server.grpc_url)
        self.client.start_stream(self._receive, stream_timeout=deadline_s)
        self.send(model, request_id, **values)

    def send(self, model="ensemble", request_id="", **values):
        inputs = infer_inputs(tensors(model, **values))
        self.client.async_stream_infer(model, inputs, request_id=request_id)

    def finish(self):
        super().finish()
        self.client.close()
        return self

    def cancel(self):
        self.client.stop_stream(cancel_requests=True)
        self.client.close()

    def _receive(self, result, error):
        if error:  # tritonclient drops the rest of a message that holds an error.
            self.arrived.put(Message("", {}, str(error), True))
            return
        response = result.get_response()
        outputs = {output.name: result.as_numpy(output.name) for output in response.outputs}
        final = response.parameters["triton_final_response"].bool_param
        self.arrived.put(Message(response.id, outputs, None, final))


def command(server, name, **values):
    return json.loads(Stream(server, command=name, **values).text)


def scrape(server):
    """Every sample, under its name and its labels' values other than model and version."""
    from prometheus_client.parser import text_string_to_metric_families

    with urllib.request.urlopen(server.metrics_url, timeout=TIMEOUT_S) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        (
            sample.name,
            *(v for k, v in sorted(sample.labels.items()) if k not in ("model", "version")),
        ): sample.value
        for family in families
        for sample in family.samples
        if sample.labels.get("model") == "tensorrt_llm"
    }
