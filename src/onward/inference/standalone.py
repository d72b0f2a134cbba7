"""Runs the model.onnx beside this file. It needs only onnxruntime and NumPy.

    python predict.py inputs.npy

Give one .npy file for each input, in order. It prints the outputs as JSON. From Python:
`Model().predict(array)`. model.onnx.json describes the inputs.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime

DTYPES = {"float": "float32", "double": "float64"}  # where ONNX's name is not NumPy's


class Model:
    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        model = Path(folder, "model.onnx")
        self.session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])

    def predict(self, *arrays: np.ndarray) -> dict[str, np.ndarray]:
        """The outputs, by their names."""
        inputs, feed = self.session.get_inputs(), {}
        if len(arrays) != len(inputs):
            wanted = ", ".join(f"{one.name} {one.shape}" for one in inputs)
            raise ValueError(f"The model takes an array for each of these: {wanted}.")
        for one, array in zip(inputs, arrays, strict=True):
            kind = one.type.removeprefix("tensor(").removesuffix(")")
            feed[one.name] = np.asarray(array).astype(DTYPES.get(kind, kind), casting="same_kind")
        names = [one.name for one in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, feed), strict=True))


if __name__ == "__main__":
    try:
        outputs = Model().predict(*map(np.load, sys.argv[1:]))
    except Exception as error:  # onnxruntime has types of its own
        sys.exit(f"Error: {error}")
    print(json.dumps({name: output.tolist() for name, output in outputs.items()}))
