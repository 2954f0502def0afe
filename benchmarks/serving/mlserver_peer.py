"""An ONNX Runtime model for MLServer, which imports it in an environment of its own."""

# mypy: disable-error-code="import-not-found"

import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse


class OnnxModel(MLModel):  # type: ignore[misc]
    async def load(self) -> bool:
        self._session = onnxruntime.InferenceSession(self.settings.parameters.uri)
        self._names = [output.name for output in self._session.get_outputs()]
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        inputs = {entry.name: NumpyCodec.decode_input(entry) for entry in payload.inputs}
        arrays = self._session.run(self._names, inputs)
        outputs = list(map(NumpyCodec.encode_output, self._names, arrays))
        return InferenceResponse(model_name=self.name, outputs=outputs)
