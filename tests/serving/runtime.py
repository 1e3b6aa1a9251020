"""Running an exported file as a caller would. As a script, it runs many files where torch cannot be imported."""

import pickle
import sys
from pathlib import Path

import numpy as np
import onnxruntime


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def feed_of(X):
    if isinstance(X, np.ndarray):
        return {"X": X.astype(float)}
    return {name: X[name].to_numpy(float if X[name].dtype.kind in "bif" else object) for name in X}


def run(path, feed):
    return np.stack(session_of(path).run(None, feed))


def predicted(model, X):
    return model.predict_proba(X)[None] if hasattr(model, "classes_") else np.stack(model.predict(X, return_std=True))


if __name__ == "__main__":
    sys.modules.update(torch=None, dkgp=None)
    for job in Path(sys.argv[1]).glob("*.job"):
        session, (feed, batches) = session_of(job.with_suffix(".onnx")), pickle.loads(job.read_bytes())
        found = [np.stack(session.run(None, {name: one[rows] for name, one in feed.items()})) for rows in batches]
        job.with_suffix(".out").write_bytes(pickle.dumps(found))
