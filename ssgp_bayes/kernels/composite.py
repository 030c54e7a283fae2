"""The public constructors of sums and products of kernels."""

from ssgp_bayes.kernels.base import Kernel, Product, Sum


def sum_kernel(*kernels: Kernel, name: str | None = None) -> Kernel:
    """``k₁ + k₂ + …``. Unlike ``+``, it keeps the nesting as written.

    Example:
        >>> kernel = sb.sum_kernel(sb.constant_kernel(), sb.linear_kernel(), name="line")
        >>> list(sb.kernel_parameters(kernel, flatten=True))
        ['line.kernel1.variance', 'line.kernel2.variance']
    """
    return Sum(kernels, name=name)


def product_kernel(*kernels: Kernel, name: str | None = None) -> Kernel:
    """``k₁ · k₂ · …``. Unlike ``*``, it keeps the nesting as written.

    A product has one free scale: the factor whose variance has a prior, or else the first with an
    omitted variance. Its other omitted variances are fixed at 1.

    Example:
        >>> kernel = sb.product_kernel(sb.constant_kernel(2.0), sb.constant_kernel(3.0))
        >>> print(sb.evaluate_kernel(kernel, [0.0]))
        [[6.]]
    """
    return Product(kernels, name=name)
