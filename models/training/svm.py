"""Support vector machines as plain weight matrices, which an ONNX graph can hold."""

import numpy as np
from sklearn.svm import SVC

from seedline.models.arrays import Array


def fit_one_vs_rest_svm(inputs: Array, labels: Array, **svc_options: object) -> tuple[Array, Array]:
    """Fit one class-balanced `SVC` per class. Return the dual coefficients (inputs, classes) and the biases.

    With two classes there is only one column, which scores class 1.
    """
    scored_labels = range(labels.max() + 1) if labels.max() > 1 else [1]
    coefficients = np.zeros((len(labels), len(scored_labels)))
    biases = np.zeros(len(scored_labels))
    for column, label in enumerate(scored_labels):
        svm = SVC(class_weight="balanced", **svc_options).fit(inputs, labels == label)
        coefficients[svm.support_, column] = svm.dual_coef_[0]
        biases[column] = svm.intercept_[0]
    return coefficients, biases
