"""Conversion to and from JSON of the model arguments of ``fit``, which a new series needs."""

from ssgp_bayes.kernels.user_code import has_user_class
from ssgp_bayes.model.spec import ModelSpec
from ssgp_bayes.posterior.encoding import (
    Json,
    NotSerializableError,
    decode_values,
    encode_values,
)
from ssgp_bayes.posterior.kernel_encoding import (
    decode_kernel,
    decode_likelihood,
    encode_kernel,
    encode_likelihood,
)


def encode_spec(spec: ModelSpec) -> Json | None:
    """Convert ``spec`` to JSON, or return ``None`` if it has a user's code or a dict by label."""
    if (
        callable(spec.kernel)
        or has_user_class(spec.kernel, spec.likelihood)
        or spec.lag is not None
    ):
        return None
    try:
        arguments = {"noise": spec.noise, "amplitude": spec.amplitude, "mean": spec.mean}
        data = {
            "kernel": encode_kernel(spec.kernel),
            "likelihood": spec.likelihood and encode_likelihood(spec.likelihood),
            "arguments": encode_values(arguments),
            "priors": encode_values(spec.priors),
            "noise_kernel": spec.noise_kernel and encode_kernel(spec.noise_kernel),
            "pooling": spec.pooling,
            "transform": spec.transform,
        }
        decode_spec(data)
    except NotSerializableError, TypeError, ValueError:
        return None
    return data


def decode_spec(data: Json) -> ModelSpec:
    """Invert ``encode_spec``."""
    kernel = decode_kernel(data["kernel"])
    assert kernel is not None
    return ModelSpec(
        kernel=kernel,
        likelihood=data["likelihood"] and decode_likelihood(data["likelihood"], None),
        priors=decode_values(data["priors"]),
        noise_kernel=decode_kernel(data["noise_kernel"]),
        pooling=data["pooling"],
        transform=data["transform"],
        **decode_values(data["arguments"]),
    )
